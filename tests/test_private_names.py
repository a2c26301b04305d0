"""Private names of torch, DeepSpeed and wandb stay in one file each, and still do what those files take them to."""

import ast
import re
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn

from runner.runtime import torch_internals
from tests.support.commands import ROOT

LIBRARIES = ("torch", "deepspeed", "wandb")
INTERNALS_FILES = {f"{library}_internals.py" for library in (*LIBRARIES, "lightning")}

PRIVATE_PATH = re.compile(rf"({'|'.join(LIBRARIES)})[\w.]*\.(_[a-zA-Z]|proto\b)")
PRIVATE_ATTRIBUTE = re.compile("_[a-z]")
PRIVATE_STRING = re.compile(r"_[a-zA-Z][\w.]*")
OUR_OBJECTS = ("self", "super()", "world", "sys", "os")
NAMED_TUPLE_API = ("_replace", "_asdict", "_fields")

# Private names that other files may look up by a string, because they do no harm if they go.
ALLOWED_STRINGS = {
    "_attn_implementation",  # of a transformers config
    "_modules",  # of nn.Module
}


def private_names(source):
    """Yield the private names of other code that a module imports, or uses as attributes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from filter(PRIVATE_PATH.match, paths)
        elif isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
            yield from filter(PRIVATE_PATH.match, paths)
        elif isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            is_private = PRIVATE_ATTRIBUTE.match(node.attr) and node.attr not in NAMED_TUPLE_API
            if PRIVATE_PATH.match(path) or (is_private and ast.unparse(node.value) not in OUR_OBJECTS):
                yield path


def private_strings(source):
    """Yield the private names of other code that a module looks up by a string."""
    for node in ast.walk(ast.parse(source)):
        if is_string(node) and PRIVATE_PATH.match(node.value):  # as for import_module
            yield node.value
        for name in attributes_looked_up(node):
            if PRIVATE_STRING.fullmatch(name) and name not in NAMED_TUPLE_API:
                yield name
        # A library's inner module may have no underscore, and be just as private.
        for name in keys_used(node, lambda mapping: ast.unparse(mapping) == "sys.modules"):
            if name.startswith(tuple(f"{library}." for library in LIBRARIES)):
                yield name


def attributes_looked_up(node):
    """Return the strings by which an expression names attributes of an object that is not ours."""
    if isinstance(node, ast.Call):
        function = ast.unparse(node.func).removeprefix("operator.")
        if function in ("attrgetter", "methodcaller"):
            return strings_in(*node.args)
        if function in ("getattr", "hasattr", "setattr", "delattr") and ast.unparse(node.args[0]) not in OUR_OBJECTS:
            return strings_in(node.args[1])
    return keys_used(node, is_foreign_namespace)


def is_foreign_namespace(node):
    """Return whether an expression is `vars(x)` or `x.__dict__`, or a set of one, for an `x` that is not ours."""
    if isinstance(node, ast.Attribute) and node.attr == "__dict__":
        return ast.unparse(node.value) not in OUR_OBJECTS
    if not isinstance(node, ast.Call) or not node.args:
        return False
    function = ast.unparse(node.func)
    if function in ("set", "frozenset"):
        return is_foreign_namespace(node.args[0])
    is_namespace = function == "vars" or (function == "getattr" and strings_in(node.args[1]) == ["__dict__"])
    return is_namespace and ast.unparse(node.args[0]) not in OUR_OBJECTS


def keys_used(node, is_mapping):
    """Return the strings in `m["a"]`, `m.get("a")`, `"a" in m` or `m - {"a"}`, if `is_mapping` accepts `m`."""
    if isinstance(node, ast.Subscript) and is_mapping(node.value):
        return strings_in(node.slice)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and is_mapping(node.func.value):
        return strings_in(*node.args[:1])
    if isinstance(node, ast.Compare) and is_mapping(node.comparators[0]):
        return strings_in(node.left)
    if isinstance(node, ast.BinOp) and is_mapping(node.left):
        return strings_in(node.right)
    return []


def strings_in(*nodes):
    """Return the strings that these expressions are, or that they list or choose between."""
    strings = []
    for node in nodes:
        if is_string(node):
            strings.append(node.value)
        elif isinstance(node, ast.Set | ast.Tuple | ast.List):
            strings += strings_in(*node.elts)
        elif isinstance(node, ast.IfExp):
            strings += strings_in(node.body, node.orelse)
    return strings


def is_string(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def test_only_those_files_use_private_names_and_their_libraries_are_bounded():
    users = {path.name for path in ROOT.glob("runner/**/*.py") if any(private_names(path.read_text()))}
    assert users == INTERNALS_FILES
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    bounded = {requirement.name for requirement in requirements if "<" in str(requirement.specifier)}
    assert bounded >= set(LIBRARIES)


def test_no_other_file_hides_a_private_name_in_a_string():
    found = []
    for path in ROOT.glob("runner/**/*.py"):
        if path.name not in INTERNALS_FILES:
            found += [(path.name, name) for name in private_strings(path.read_text()) if name not in ALLOWED_STRINGS]
    assert found == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ('getattr(module, "_hooks", None)', ["_hooks"]),
        ('setattr(module, "_a" if flag else "_b", 1)', ["_a", "_b"]),
        ('operator.attrgetter("_hooks")', ["_hooks"]),
        ('vars(module)["_GROUP"] = None', ["_GROUP"]),
        ('module.__dict__.pop("_hooks")', ["_hooks"]),
        ('"_hooks" in getattr(module, "__dict__", {})', ["_hooks"]),
        ('set(vars(module)) - {"_hooks"}', ["_hooks"]),
        ('sys.modules["deepspeed.comm.comm"].cdb', ["deepspeed.comm.comm"]),
        ('import_module("torch._dynamo")', ["torch._dynamo"]),
        ('vars(self).pop("_client"), getattr(self, "_client"), hasattr(row, "_fields")', []),
        ('getattr(module, "__name__"), node["_target_"], name + "_epoch", sys.modules["torch"]', []),
    ],
)
def test_a_private_name_in_a_string_is_found(source, names):
    assert list(private_strings(source)) == names


def test_replaced_kernels_nest_and_are_put_back():
    def always(value):
        return torch_internals.kernels_replaced("CPU", {"sinc": lambda tensor: torch.full_like(tensor, value)})

    zero = torch.zeros(1)
    with always(2):
        with pytest.raises(ZeroDivisionError), always(3):
            assert torch.sinc(zero) == 3
            raise ZeroDivisionError
        assert torch.sinc(zero) == 2
    assert torch.sinc(zero) == 1


def test_recompile_limits_nest_and_are_put_back():
    config = torch.compiler.config
    before = (config.recompile_limit, config.accumulated_recompile_limit, config.fail_on_recompile_limit_hit)
    made_earlier = torch_internals.more_recompiles(3)
    with torch_internals.recompiles_or_failure(5):
        with made_earlier:
            with torch_internals.recompiles_or_failure(2):
                assert config.recompile_limit == 2
            assert config.recompile_limit == 15
        assert (config.recompile_limit, config.fail_on_recompile_limit_hit) == (5, True)
    assert (config.recompile_limit, config.accumulated_recompile_limit, config.fail_on_recompile_limit_hit) == before


def test_a_second_fake_group_is_refused_and_leaves_the_first():
    torch_internals.join_fake_group(4)
    try:
        with pytest.raises(ValueError, match="twice"):
            torch_internals.join_fake_group(2)
        assert torch.distributed.get_world_size() == 4
    finally:
        torch.distributed.destroy_process_group()


def test_the_base_classes_cover_torchs_layers():
    norms = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.LazyBatchNorm1d)
    assert all(issubclass(kind, torch_internals.BatchNorm) for kind in norms)


def test_step_hooks_and_views_are_seen():
    weight = nn.Parameter(torch.ones(2, 3))
    assert torch_internals.base_of(weight.T) is torch_internals.base_of(weight) is weight
    for register in (torch.optim.SGD.register_step_pre_hook, torch.optim.SGD.register_step_post_hook):
        optimizer = torch.optim.SGD([weight])
        assert not torch_internals.has_step_hooks(optimizer)
        register(optimizer, lambda *_: None)
        assert torch_internals.has_step_hooks(optimizer)


def test_the_fused_kernels_are_those_of_adam_and_adamw():
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        ours, theirs, gradient = torch.ones(3), torch.ones(3), torch.tensor([1.0, -2.0, 3.0])
        theirs.grad = gradient.clone()
        kind([theirs], lr=0.1, weight_decay=0.5).step()
        settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.5, "eps": 1e-8}
        state = [torch.zeros(3)], [torch.zeros(3)], [], [torch.ones(())]
        kernel = torch_internals.fused_adam_kernel(kind is torch.optim.AdamW)
        kernel([ours], [gradient], *state, **settings, amsgrad=False, maximize=False)
        torch.testing.assert_close(ours, theirs)


def test_compiled_code_is_recognised():
    compiled, x = torch.compile(nn.Linear(2, 2), backend="aot_eager"), torch.ones(2)
    assert [torch_internals.plain_name(name) for name, _ in compiled.named_parameters()] == ["weight", "bias"]
    assert torch_internals.is_compiled_node(compiled(x).grad_fn)
    assert not torch_internals.is_compiled_node(nn.Linear(2, 2)(x).grad_fn)
    assert torch_internals.compile_options("reduce-overhead") == {"triton.cudagraphs": True}
    limit = torch.compiler.config.recompile_limit
    with torch_internals.more_recompiles(3):
        assert torch.compiler.config.recompile_limit == 3 * limit


def test_the_flop_formula_of_a_product():
    a, b = torch.ones(2, 3), torch.ones(3, 5)
    assert torch_internals.flop_formula(torch.ops.aten.mm)(a, b, out_val=a @ b) == 2 * 2 * 3 * 5
    assert torch_internals.flop_formula(torch.ops.aten.add) is None
