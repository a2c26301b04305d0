"""Private names of torch, DeepSpeed and wandb stay in one file each, and still do what those files take them to."""

import ast
import re
import tomllib

import torch
from packaging.requirements import Requirement
from torch import nn

from runner.runtime import torch_internals
from tests.support.commands import ROOT

LIBRARIES = ("torch", "deepspeed", "wandb")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            paths = [f"{node.module}.{each.name}" for each in node.names]
        elif isinstance(node, ast.Import):
            paths = [each.name for each in node.names]
        else:
            paths = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        yield from (path for path in paths if re.match(rf"({'|'.join(LIBRARIES)})[\w.]*\.(_[a-zA-Z]|proto\b)", path))
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):  # on any object but this one
            owner = ast.unparse(node.value)
            own = ("self", "super()", "world", "sys", "os")
            if owner not in own and node.attr not in ("_replace", "_asdict"):
                yield ast.unparse(node)


def test_only_those_files_use_private_names_and_their_libraries_are_bounded():
    users = {path.name for path in ROOT.glob("runner/**/*.py") if any(private_names(path.read_text()))}
    assert users == {f"{library}_internals.py" for library in (*LIBRARIES, "lightning")}
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert {each.name for each in requirements if "<" in str(each.specifier)} >= set(LIBRARIES)


def test_the_base_classes_cover_torchs_layers():
    norms, dropouts = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.LazyBatchNorm1d), (nn.Dropout, nn.Dropout2d)
    assert all(issubclass(each, torch_internals.BatchNorm) for each in norms)
    assert all(issubclass(each, torch_internals.Dropout) for each in dropouts)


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
