"""Packs `sheaf` and all that it needs, but the C library and the GPU's driver, into an archive."""

import argparse
import gzip
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

# Libraries look for settings and plug-ins under the folder that they were installed in. On another
# machine any user might own that path, so it is replaced by one that takes root to create.
NEUTRAL_PREFIX = b"/opt/sheaf"

OPENED_ON_A_GPU = ["targets/x86_64-linux/lib/libcublasLt.so.13", "lib/libnccl.so.2"]
LINKED_FOR_A_GPU = "targets/x86_64-linux/lib/libcudart_static.a"
CERTIFICATES = "ssl/cacert.pem"
# The toolchain's ncurses can't read a distribution's terminfo, whose folders have other names.
TERMINALS = ["alacritty", "foot", "linux", "rxvt", "screen", "tmux", "vt", "xterm"]


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, target)


def libraries_of(program: Path, host: Path) -> set[str]:
    """The toolchain's shared libraries that it needs, directly or not, relative to `host`."""
    found: set[str] = set()
    unread = [program]
    while unread:
        needed = subprocess.check_output(["patchelf", "--print-needed", unread.pop()], text=True)
        for path in {f"lib/{name}" for name in needed.split()} - found:
            if (host / path).exists():
                found.add(path)
                unread.append(host / path)
    return found


def add_licenses(root: Path, prefix: Path, paths: set[str]) -> None:
    """Copies the licences of the packages that installed `paths`, and lists each package."""
    for record in sorted(prefix.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if paths.isdisjoint(package["files"]):
            continue
        unpacked = Path(package["extracted_package_dir"])
        folders = [each for each in unpacked.glob("*/licenses") if each.is_dir()]
        if not folders:
            raise SystemExit(f"There is no licence in {unpacked}. Install the toolchain again.")
        for folder in folders:
            shutil.copytree(folder, root / "licenses" / package["name"], dirs_exist_ok=True)
        with (root / "licenses/packages.txt").open("a") as index:
            print(record.stem, package["license"], sep="\t", file=index)


def neutralize(root: Path, prefix: Path) -> None:
    neutral = NEUTRAL_PREFIX.ljust(len(bytes(prefix)), b"/")
    for file in filter(Path.is_file, root.rglob("*")):
        file.write_bytes(file.read_bytes().replace(bytes(prefix), neutral))


def add_program(root: Path, program: Path, host: Path) -> None:
    libraries = libraries_of(program, host)
    packed = copy(program, root / "libexec/sheaf")
    binaries = [packed, *(copy(host / path, root / path) for path in libraries)]
    strip = host / "bin/x86_64-conda-linux-gnu-strip"
    subprocess.check_call([strip, "--strip-debug", *binaries])
    subprocess.check_call(["patchelf", "--set-rpath", "$ORIGIN/../lib", packed])
    copy(host / CERTIFICATES, root / "share/cacert.pem")
    for family in TERMINALS:
        for description in host.glob(f"share/terminfo/*/{family}*"):
            copy(description, root / description.relative_to(host))
    neutralize(root, host)
    add_licenses(root, host, libraries | {CERTIFICATES})


def add_gpu_libraries(root: Path, cuda: Path) -> None:
    for path in OPENED_ON_A_GPU:
        copy(cuda / path, root / "lib" / Path(path).name)
    add_licenses(root, cuda, {*OPENED_ON_A_GPU, LINKED_FOR_A_GPU})


def normalized(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Leaves out the builder and the time, so that equal inputs give an equal archive."""
    runs = entry.isdir() or Path(entry.name).parent.name in ("bin", "libexec")
    mode = 0o755 if runs else 0o644
    return entry.replace(mode=mode, mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def write_archive(root: Path, output: Path) -> None:
    with (
        gzip.GzipFile(output, "wb", compresslevel=4, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        archive.add(root, "sheaf", filter=normalized)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--host", type=Path, required=True, help="the toolchain that built it")
    parser.add_argument("--cuda", type=Path, help="the toolchain with cuBLASLt and NCCL")
    parser.add_argument("files", nargs="*", metavar="NAME=SOURCE", help="further files")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        add_program(root, asked.program, asked.host)
        if asked.cuda:
            add_gpu_libraries(root, asked.cuda)
        for name, source in (each.split("=") for each in asked.files):
            copy(Path(source), root / name)
        write_archive(root, asked.output)


if __name__ == "__main__":
    main()
