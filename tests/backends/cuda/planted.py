"""Plants a bug in a kernel file and runs the quick cases: `planted.py FILE OLD NEW OCCURRENCE`.

It prints the first case that fails, or "no failure". A sanitizer's report ends it sooner.
"""

import sys

from amptutor.backends import get_backend
from amptutor.backends.cuda import launches
from tests import cuda_on_cpu
from tests.backends.cuda import cases


def main(file, old, new, occurrence):
    read = launches.read_kernel_file
    parts, count = read(file).split(old), int(occurrence)
    assert len(parts) > count, f"{file}.cu no longer has {old!r}"
    changed = old.join(parts[:count]) + new + old.join(parts[count:])
    launches.read_kernel_file = lambda name: changed if name == file else read(name)

    backend = get_backend("cuda")
    settings = cuda_on_cpu.installed_device().settings
    kind = {"gemm": "matmul", "loading": "matmul", "reduce": "reductions"}[file]
    for case in (case for case in cases.QUICK if case.name.startswith(kind)):
        for settings.reverse in (False, True):
            if difference := case.difference(backend):
                print(f"caught by {case.name}: {difference}")
                return
    print("no failure")


if __name__ == "__main__":
    main(*sys.argv[1:])
