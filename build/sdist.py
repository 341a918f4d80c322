"""The pinned JAX release: fetch it, verify it, unpack it."""

import compileall
import dataclasses
import hashlib
import pathlib
import re
import tarfile
import tomllib

from project import CACHE, FORK, BuildError, pip, read_text, say, scratch, show

PIN = FORK / "pin.toml"
VERSION = re.compile(r"[0-9]+(\.[0-9]+){2,3}")


@dataclasses.dataclass(frozen=True)
class Pin:
  version: str
  sha256: str

  def text(self) -> str:
    return f'version = "{self.version}"\nsha256 = "{self.sha256}"\n'


def read_pin() -> Pin:
  try:
    fields = tomllib.loads(read_text(PIN))
  except tomllib.TOMLDecodeError as error:
    raise BuildError(f"{show(PIN)} is not valid TOML: {error}") from None
  pin = Pin(str(fields.get("version")), str(fields.get("sha256")).lower())
  if not VERSION.fullmatch(pin.version):
    raise BuildError(f'{show(PIN)} needs a line like version = "x.y.z".')
  if not re.fullmatch("[0-9a-f]{64}", pin.sha256):
    raise BuildError(
      f"The checksum in {show(PIN)} is not 64 hexadecimal digits. Restore it "
      f"with `git checkout {show(PIN)}`."
    )
  return pin


def _archive(version: str) -> pathlib.Path:
  return CACHE / f"jax-{version}.tar.gz"


def _sha256(path: pathlib.Path) -> str:
  return hashlib.sha256(path.read_bytes()).hexdigest()


def _download(version: str, sha256: str | None) -> None:
  say(f"Fetching the source of JAX {version}")
  with scratch() as folder:
    # Given a hash, pip checks it before it runs the archive's setup.py.
    wanted = folder / "requirements.txt"
    wanted.write_text(
      f"jax=={version}" + (f" --hash=sha256:{sha256}" if sha256 else "")
    )
    try:
      pip(
        *("download", "--no-deps", "--no-binary=jax"),
        *("--requirement", wanted, "--dest", folder / "out"),
        failure=f"pip could not fetch the source of JAX {version}. Check the "
        "version, the network and the index (`pip config list`), or save the "
        f"sdist as {show(_archive(version))}.",
      )
    except BuildError as error:
      if found := re.search(r"Got +([0-9a-f]{64})", str(error)):
        raise BuildError(
          f"Wrong checksum for the source of JAX {version}, which was "
          f"discarded.\n  pinned:  {sha256}\n  fetched: {found[1]}\n"
          f"If {show(PIN)} was edited, restore it; `make bump` changes the "
          "release. Otherwise pip's index serves another file than the pinned "
          "one: see `pip config list`."
        ) from None
      raise
    (archive,) = (folder / "out").iterdir()
    archive.rename(_archive(version))


def pin_release(version: str) -> Pin:
  """Pins the sdist that pip's index serves for `version`."""
  if not _archive(version).exists():
    _download(version, None)
  return Pin(version, _sha256(_archive(version)))


def fetch(pin: Pin) -> pathlib.Path:
  """Returns the sdist, with its checksum verified."""
  archive = _archive(pin.version)
  if not archive.exists():
    _download(pin.version, pin.sha256)
  if (found := _sha256(archive)) != pin.sha256:
    raise BuildError(
      f"Wrong checksum for {show(archive)}.\n"
      f"  pinned: {pin.sha256}\n  found:  {found}\n"
      f"If {show(PIN)} was edited, restore it; `make bump` changes the "
      "release. Otherwise delete the archive, and it is fetched again."
    )
  return archive


def unpack(pin: Pin, target: pathlib.Path) -> None:
  """Unpacks stock JAX as the new folder `target`."""
  with scratch() as folder, tarfile.open(fetch(pin)) as archive:
    archive.extractall(folder, filter="data")
    (top,) = folder.iterdir()
    top.rename(target)


def stock(pin: Pin) -> pathlib.Path:
  """Returns a folder that gives stock JAX when it is on PYTHONPATH."""
  target = CACHE / f"stock-{pin.version}-{pin.sha256[:8]}"
  if not target.exists():
    unpack(pin, target)
    compileall.compile_dir(target / "jax", quiet=1)  # As pip would.
  return target
