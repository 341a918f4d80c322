"""A library can wrap the linear maps of Jacobians and `linear_transpose`."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest
from jax.interpreters import ad


class LinearMapHooksTest(absltest.TestCase):
  def test_hook_replaces_the_map(self):
    names = []

    def doubled(name, f):
      names.append(name)
      return lambda x: f(jax.tree.map(lambda leaf: 2 * leaf, x))

    ad.linear_map_hooks.append(doubled)
    self.addCleanup(ad.linear_map_hooks.remove, doubled)
    f, x = lambda x: 3 * x, jnp.ones(2)
    np.testing.assert_array_equal(jax.jacfwd(f)(x), 6 * np.eye(2))
    np.testing.assert_array_equal(jax.jacrev(f)(x), 6 * np.eye(2))
    np.testing.assert_array_equal(jax.linear_transpose(f, x)(x)[0], [6, 6])
    self.assertEqual(names, ["jacfwd", "jacrev", "linear_transpose"])


if __name__ == "__main__":
  absltest.main()
