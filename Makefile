# Names the jobs. They are carried out in build/, starting at build/cli.py.

MPI = mpich
TESTS =
FILES =
SUITE =
CASES =
JAX =
DELAY =

# Values travel unexpanded in the environment, so no shell ever parses them.
$(foreach name,MPI TESTS FILES SUITE CASES JAX DELAY JAX_TESTS PYTHON,\
  $(eval override $(name) := $$(value $(name)))$(eval export $(name)))

RUN = @sh build/python.sh build/cli.py $@

.NOTPARALLEL:
.PHONY: help demo test test-sanitized test-races test-hosts docs wheel format \
  lint import export check-export check-patches test-upstream test-downstream bench \
  benchmark-overhead bump bump-continue bump-abort clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+ ?:.*## / {printf "%-19s %s\n", $$1, $$2}' Makefile

demo: ## Check a gradient across 2 MPI ranks [MPI=openmpi]
	$(RUN) "$$MPI"

test: ## Test the installed wheels [MPI=openmpi|mpich4] [TESTS=tests/mpi]
	$(RUN) "$$MPI" "$$TESTS"

test-sanitized: ## Run MPI tests under AddressSanitizer and UBSan [TESTS=...]
	$(RUN) "$$TESTS"

test-races: ## Run the tests of threads under ThreadSanitizer [TESTS=...]
	$(RUN) "$$TESTS"

test-hosts: ## Test across two network namespaces, as root [DELAY=ms] [TESTS=...]
	$(RUN) "$$DELAY" "$$TESTS"

docs: ## Build the manual as a site, in site/
	$(RUN)

wheel: ## Build the jax and jaxmpi wheels, and their constraints, in dist/
	$(RUN)

format: ## Format the Python and the C++
	$(RUN)

lint: ## Check formats, types, lint and the layers of the Python and the C++
	$(RUN)

import: ## Turn patches/ into commits to edit, in jax_fork/tree
	$(RUN)

export: ## Write those commits back to patches/
	$(RUN)

check-export: ## Check that an export would change nothing
	$(RUN)

check-patches: ## Check that each patch's test passes on the fork only
	$(RUN)

test-upstream: ## Compare JAX's tests with stock [JAX_TESTS=path] [FILES=api]
	$(RUN) "$$JAX_TESTS" "$$FILES"

test-downstream: ## Compare a library's tests with stock [SUITE=path] [CASES=n]
	$(RUN) "$$SUITE" "$$CASES"

bench: ## Time jaxmpi beside mpi4jax, mpi4py and C
	$(RUN)

benchmark-overhead: ## Time programs with no effects beside stock JAX
	$(RUN)

bump: ## Rebase the patches onto the release JAX=x.y.z
	$(RUN) "$$JAX"

bump-continue: ## Go on with a bump that stopped at a conflict
	$(RUN)

bump-abort: ## Undo a bump that stopped at a conflict
	$(RUN)

clean: ## Delete all that was built or fetched, but not jax_fork/tree
	$(RUN)
