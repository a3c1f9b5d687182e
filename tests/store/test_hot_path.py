"""The CUDA path does little for each call, never waits, and compiles each kernel once."""

import re
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from builders import FLAG, NUMBER, assert_same, given
from gpubuf import Buffer, Field, Image, OnlineFirst, Pixels, Prioritized, Windows
from workload import Workload

pytest.importorskip("triton")

from bench.counting import device_work
from bench.hot_calls import hot_calls
from gpubuf_kernels.core.launch_gpu import Launch

WAITING = {
    "tolist",
    "numpy",
    "cpu",
    "item",
    "tensor",
    "as_tensor",
    "nonzero",
    "__bool__",
    "__int__",
}


@pytest.fixture
def launched(monkeypatch):
    """Each launch and its number of programs. Setting `launched.dry` keeps them from running."""

    class Launches(list):
        dry = running = False

    found, launch = Launches(), Launch.__call__

    def noted(self, *words):
        found.append((self, self._sizes(*words[: self._counted])[0]))
        found.running = True
        try:
            return None if found.dry else launch(self, *words)
        finally:
            found.running = False

    monkeypatch.setattr(Launch, "__call__", noted)
    return found


@pytest.mark.varied
def test_each_call_keeps_to_its_device_work(device_backend, launched):
    names = []
    for hot in hot_calls(side=4, rows=2):
        hot.call()
        launched.dry = True
        if hot.gain:
            hot.gain()
        work = device_work(hot.call)
        launched.dry = False
        assert 0 < len(work) <= hot.work, (hot.name, work)
        names.append(hot.name)
    assert len(names) == 20


def test_a_warm_round_never_waits(device_backend, launched):
    found = []

    class Waits(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if getattr(func, "__name__", "") in WAITING and not launched.running:
                found.append(func.__name__)
            return func(*args, **kwargs or {})

    workload = Workload()
    workload.round(3)
    launched.dry = True
    with Waits():
        workload.round(3)
        assert found == []
        len(workload.buffer)
    assert found


def test_nothing_compiles_as_the_cursor_the_batch_and_the_views_change(compiled, launched):
    workload = Workload()
    workload.round(16)
    warm = {launch.compiled.hash for launch, _ in launched}
    rollout = {key: torch.stack([value] * 4) for key, value in workload.step.items()}
    for time, rows in enumerate((1, 7, 32, 3)):
        workload.step = {key: values[time] for key, values in rollout.items()}
        workload.round(rows)
    assert {launch.compiled.hash for launch, _ in launched} == warm


def test_views_at_any_address_are_read_rightly(backend):
    buffer = Buffer({"x": Field((4,)), "obs": Image((2, 2, 3))}, 6, num_envs=2)
    numbers = torch.arange(99, device=buffer.device)
    steps = [
        {"x": numbers.float()[n:][:8].view(2, 4), "obs": numbers.byte()[n:][:24].view(2, 2, 2, 3)}
        for n in range(2)
    ]
    steps.append(
        {"x": numbers.float()[:8].view(4, 2).T, "obs": steps[1]["obs"].flip(0).transpose(1, 2)}
    )
    for step in steps:
        buffer.add(step)
    assert_same(
        buffer.steps(1), {key: torch.stack([step[key][1] for step in steps]) for key in steps[0]}
    )


def test_more_work_takes_more_programs(device_backend, launched):
    def programs(envs, steps, rows):
        buffer = Buffer({"x": NUMBER, "is_last": FLAG}, envs * steps, num_envs=envs)
        samplers = [
            Windows(buffer, 1, episodes="within", select=s)
            for s in (None, Prioritized(), OnlineFirst())
        ]
        ids = torch.zeros(rows, dtype=torch.int64, device=buffer.device)
        launched.clear()
        launched.dry = True
        buffer.extend(
            given(
                buffer,
                {"x": torch.zeros(steps, envs).long(), "is_last": torch.zeros(steps, envs).bool()},
            )
        )
        for sampler in samplers:
            sampler._found_after = 0
            sampler.sample(rows)
        samplers[1].selector.update(ids, ids)
        buffer.update(ids, {"x": ids})
        launched.dry = False
        most = Counter()
        for launch, count in launched:
            most |= Counter({launch.kernel.function.fn.__name__: count})
        return most

    small = programs(2, 2, 2)
    assert len(small) == 9
    for large, kernels in (
        (programs(2, 2, 20_000), "_plan _gather _descend _assign _fresh _overwrite"),
        (programs(8192, 2, 2), "_append _catch_up _follow _plan _fresh"),
        (programs(2, 4096, 2), "_append _catch_up _follow"),
    ):
        assert [name for name in kernels.split() if large[name] < 8 * small[name]] == []


FORMS = {
    "planar": Pixels(),
    "stacked": Pixels(stack=4),
    "bytes": Pixels(torch.uint8, stack=4),
    "HWC": Pixels(layout="HWC"),
    "channels_last": Pixels(torch.float16, layout="channels_last", stack=3),
    "as added": None,
    "shifted": Pixels(shift=4, crop=(60, 56), mean=0.5),
}


def accesses(launch):
    """How often the compiled code reads and writes global memory, by the bytes of one access."""
    found = {"ld": Counter(), "st": Counter()}
    for kind, lanes, bits in re.findall(
        r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)", launch.compiled.asm["ptx"]
    ):
        found[kind][int(lanes or 1) * int(bits) // 8] += 1
    return found["ld"], found["st"]


@pytest.mark.parametrize("max_bytes", [None, 400_000])
def test_frames_move_a_word_or_more_at_a_time(compiled, launched, max_bytes):
    buffer = Buffer({"obs": Image((64, 64, 3), max_bytes=max_bytes), "is_last": FLAG}, 9)
    bare = Buffer({"is_last": FLAG}, 9)
    bare.add({"is_last": [True]})
    flags = accesses(launched[-1][0])
    buffer.add({"obs": torch.ones(1, 64, 64, 3).byte().numpy(), "is_last": [True]})
    assert [counts[1] for counts in accesses(launched[-1][0])] == [counts[1] for counts in flags]
    for name, pixels in FORMS.items():
        Windows(buffer, 1, keys=["obs"], pixels=pixels).sample(1)
        loads, stores = accesses(launched[-1][0])
        assert not loads[1] and min(stores) >= 4, name
        if pixels and pixels.dtype is torch.float32:
            assert stores[16] >= 6, name
        if name in ("planar", "stacked") and not max_bytes:
            ptx = launched[-1][0].compiled.asm["ptx"]
            assert ptx.count(";\n") < 600 and ".shared." not in ptx


COMPILING = """
import json, sys, torch, triton
from triton.backends.compiler import GPUTarget
from bench import standin
from gpubuf._store import choice
from gpubuf_kernels.core.launch_gpu import Launch
from gpubuf import *
from gpubuf.gym.pauses import AutoresetMode, Pauses

class AbsentGpu:
    get_current_device = get_current_stream = staticmethod(lambda *_: 0)
    get_current_target = staticmethod(lambda: GPUTarget("cuda", int(sys.argv[1]), 32))

triton.runtime.driver.set_active(AbsentGpu())
built = {}
def build(self, *words):
    built[self.kernel.function.fn.__name__] = self.compile(len(words))
Launch.__call__ = build
choice.device_for = lambda _: standin.StandIn(torch.device("cpu"))
flag = Field((), torch.bool)
fields = {"obs": Image((8, 8, 3), max_bytes=999_999), "reward": Field()}
fields |= {"terminated": flag, "is_last": flag}
buffer = Buffer(fields, 640, num_envs=32)
buffer.add({key: torch.zeros(32, *field.shape).to(field.dtype) for key, field in fields.items()})
ids, pixels = torch.zeros(2).long(), Pixels(torch.bfloat16, layout="HWC", shift=1)
buffer.update(ids, {"reward": ids.float()})
buffer.end_episode()
buffer._storage.ledger.live(ids)
for selector in (ByEpisode(), OnlineFirst(), Recent(2), Prioritized()):
    sampler = Transitions(buffer, gamma=0.9, pixels=pixels, select=selector)
    sampler._found_after = 0
    sampler.sample(2)
Pauses(2, AutoresetMode.NEXT_STEP, buffer._device).advance(ids.bool(), ids.bool())
selector.update(ids, ids), selector.is_valid(ids), selector.random(2)
print(*(name for name, kernel in built.items() if kernel.asm["cubin"]))
"""


@pytest.mark.parametrize("capability", [75, 120])
def test_every_kernel_compiles_for_old_and_new_gpus(capability, root, script):
    source = "".join(path.read_text() for path in root.glob("kernels/**/*_gpu.py"))
    kernels = set(re.findall(r"return Kernel\(\s*(\w+)", source))
    assert set(script(COMPILING, capability, TRITON_INTERPRET="0").split()) == kernels


def test_importing_needs_no_extras():
    extras = "{'triton', 'numba', 'gymnasium', 'h5py', 'PIL', 'pyarrow', 'av', 'zarr'}"
    code = "import sys, gpubuf, gpubuf.storm"
    code += "; buffer = gpubuf.Buffer({'x': gpubuf.Field()}, 9, device='cpu')"
    code += f"; gpubuf.Windows(buffer, 1); assert not {extras} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
