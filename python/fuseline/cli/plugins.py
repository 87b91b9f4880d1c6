"""`fuseline plugins`."""

import keyword
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from string import Template

from fuseline.errors import FuselineError
from fuseline.outputs import Content, write_files
from fuseline.plugins.registry import registry
from fuseline.plugins.sources import KINDS, is_ours
from fuseline.plugins.validation import validate

_PACKAGE = """\
from fuseline.plugin_helpers import create_lazy_module

COMPONENTS = {"kernels": {}, "backends": {}, "steps": {}}
__getattr__, __dir__ = create_lazy_module(COMPONENTS, __name__)
"""
_ENTRIES = Template("""
COMPONENTS.setdefault("kernels", {})["$Name"] = ".$name"
COMPONENTS.setdefault("backends", {})["${Name}Cpp"] = ".$name"
""")
_MODULE = Template('''\
import torch

import fuseline
from fuseline.plugin_helpers import Launch


# To use it in a model, add operators="mylib::$name" or infer_transform=a pattern.
@fuseline.kernel
class $Name:
    gain: float = 1.0

    def reference(self, x):
        return torch.relu(x) * self.gain


@fuseline.backend(target_kernel="$Name", language="cpp")
class ${Name}Cpp:
    def applies(self, node):
        return node.dtype is torch.float32 and len(node.shape) == 2

    def launch(self, node):
        rows, columns = node.shape
        source = """
        for (int64_t i = block_x * columns; i < (block_x + 1) * columns; ++i) {
          out.store(i, fl::maximum(x[i], 0.0f) * gain);
        }
        """
        return Launch(source, (rows,), parameters={"columns": columns, "gain": node.kernel.gain})
''')
_TEST = Template("""\
import torch

from fuseline.testing import check_kernel


def test_$name():
    outcomes = check_kernel("$Name", (torch.randn(3, 5),), {"gain": 2.0})
    assert outcomes == {"reference": "passed", "project:${Name}Cpp": "passed"}
""")


def listing(*, check: bool) -> Iterator[tuple[str, bool]]:
    """Lines, each with whether it is a fault."""
    for source in registry().sources.values():
        yield f"{source.name} ({source.place})", False
        try:
            entries = [(kind, name) for kind in KINDS for name in source.names(kind)]
        except FuselineError as error:
            yield _explained(error), True
            continue
        for kind, short in entries:
            name = f"{source.name}:{short}"
            line = f"  {kind[:-1]:<9}{name}"
            try:
                component = source.load(kind, short) if check else None
                if check and source.name != "fuseline":
                    validate(name, component)
            except FuselineError as error:
                yield f"{line}\n{_explained(error)}", True
            else:
                yield line + "  ok" * check, False


def _explained(error: FuselineError) -> str:
    """With the traceback, if it began in the plugin's own code."""
    cause = error.__cause__
    own = cause is not None and not isinstance(cause, FuselineError)
    text = "".join([f"{error}\n", *(traceback.format_exception(cause) if own else ())])
    return "\n".join(f"    {line}" for line in text.splitlines())


def new_plugin(given: str) -> list[Path]:
    """Write a kernel with a backend into ./plugins, and a test. Returns the files."""
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|-", "_", given).lower()
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name):
        raise FuselineError(f"'{given}' cannot name a module. Try one like my_kernel.")
    names = {"name": name, "Name": name.title().replace("_", "")}
    folder = Path("plugins")
    package, module, test = folder / "__init__.py", folder / f"{name}.py", Path(f"test_{name}.py")
    if folder.exists() and not is_ours(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise FuselineError("./plugins belongs to another tool. Run this in another folder.")
    for path in (module, test):
        if path.exists():
            raise FuselineError(f"{path} exists already.")
    if any(f"project:{names['Name']}" in registry().names(kind) for kind in KINDS):
        raise FuselineError(f"./plugins has a {names['Name']} already.")
    start = package.read_bytes() if package.exists() else _PACKAGE.encode()
    files: dict[Path, Content] = {
        module: _MODULE.substitute(names),
        test: _TEST.substitute(names),
        package: lambda file: file.write(start + _ENTRIES.substitute(names).encode()),
    }
    write_files(files, make_folders=True)
    return [package, module, test]
