"""Every resize reads the pixels that eager PyTorch reads."""

import random
from functools import partial

import pytest
from eager import F, agree, torch
from helpers import seeds

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


def resizes(*settings):
    return {str(each): partial(F.interpolate, **each) for each in settings}


def test_scales_that_round_to_the_same_or_twice_the_size():
    settings = [{"mode": mode, "scale_factor": (2.2, 1.1)} for mode in ("nearest", "nearest-exact", "bilinear")]
    settings += [{"mode": "bicubic", "scale_factor": 1.1}, {"mode": "nearest", "scale_factor": (2.2, 31.0)}]
    agree(resizes(*settings), torch.rand(1, 2, 4, 5))


def test_bytes_are_blended_in_fixed_point():
    settings = [{"mode": mode, "size": (7, 9)} for mode in ("bilinear", "bicubic")]
    agree(resizes(*settings), torch.randint(256, (1, 3, 5, 6), dtype=torch.uint8))


def test_an_infinite_region_stays_infinite():
    x = torch.zeros(1, 1, 4, 4).index_fill(3, torch.tensor([2, 3]), -torch.inf)
    agree(resizes({"mode": "bilinear", "size": (6, 7)}), x)


@pytest.mark.thorough
@seeds(6)
def test_random_resizes(seed):
    rng = random.Random(seed)
    dtype = (torch.float32, torch.uint8, torch.float64, torch.bfloat16)[seed % 4]
    rank = 2 if dtype == torch.uint8 or seed < 4 else 1 + seed // 2 % 2 * 2
    longest = 12 if rank == 3 else 80
    x = torch.rand(2, rng.choice([1, 3, 4]), *(rng.randint(4, longest) for _ in range(rank)))
    x = (x * 256 if dtype == torch.uint8 else x + 1).to(dtype)
    if rank > 1 and rng.random() < 0.5:
        x = x.contiguous(memory_format=CHANNELS_LAST[rank])

    def setting(mode):
        corners = {"align_corners": rng.random() < 0.4} if "linear" in mode or "cubic" in mode else {}
        if rng.random() < 0.4:
            return {"mode": mode, "size": [rng.randint(1, longest + 20) for _ in range(rank)], **corners}
        scales = [rng.choice([1.0, 1.01, 2.0, 2.01, 0.7, rng.uniform(0.3, 3)]) for _ in range(rank)]
        return {"mode": mode, "scale_factor": scales, "recompute_scale_factor": rng.random() < 0.3, **corners}

    modes = ["nearest", "nearest-exact", LINEAR[rank], *["bicubic"] * (rank == 2), *["area"] * dtype.is_floating_point]
    # In f32 a place is only known to its last bit, which a fused multiply-add in PyTorch may change.
    tolerances = {"rtol": 0, "atol": 3e-5} if dtype == torch.float32 else {}
    agree(resizes(*map(setting, modes * 2)), x, **tolerances)
