import pytest

from popcorn._loop import nsight
from popcorn._loop.diagnosis import diagnose
from popcorn._loop.verdict import Time


def test_profile_lists_what_a_call_runs(loop):
    loop.write()
    code, text = loop.text("loop", "profile", "faint", "--device", "cpu")
    assert code == 0
    assert "aten::tanh" in text
    assert "Limited by" in text
    loop.write("def faint(x, gain): print('last words', flush=True); os._exit(3)")
    code, text = loop.text("loop", "profile", "faint", "--device", "cpu")
    assert code == 2
    assert "exit status 3\n    last words" in text


KERNEL = {"kernel": "k", "launches": 1, "time_ms": 1.0, "spills": False}
FAR = {"bandwidth": 20, "compute": 10}


@pytest.mark.parametrize(
    ("host_ms", "kernel", "shares", "flops_per_byte", "limit"),
    [
        (2.0, {}, FAR, 0, "launch"),
        (0.1, {"launches": 400}, FAR, 0, "launch"),
        (0.1, {"spills": True}, FAR, 0, "spills"),
        (0.1, {"spills": True}, {"bandwidth": 5, "compute": 75}, 900, "compute"),
        (0.1, {"bandwidth_pct": 10, "compute_pct": 90}, FAR, 0, "compute"),
        (0.1, {}, FAR, 1, "bandwidth"),
        (0.1, {}, None, 900, "compute"),
    ],
)
def test_diagnosis(host_ms, kernel, shares, flops_per_byte, limit):
    time = Time(1.0, 0, 1.0, 0, host_ms, 1, False)
    assert diagnose(time, [KERNEL | kernel], shares, flops_per_byte)[0] == limit


def test_nsight_is_spared_a_call_of_very_many_launches():
    with pytest.raises(nsight.Unavailable, match="5000 launches"):
        nsight.counters(None, None, 5000)


def test_nsight_reports_are_summed_by_kernel():
    lines = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"']
    for launch, values in enumerate([("1,500,000", "80.5", "20", "64", "0"), ("500,000", "1", "1", "64", "0")]):
        lines += [f'"{launch}","f<a, b>","{m}","","{v}"' for m, v in zip(nsight._METRICS, values, strict=True)]
    (row,) = nsight.parse("\n".join(lines))
    assert list(row.values()) == ["f<a, b>", 2, 2.0, 64, False, 80.5, 20]
    with pytest.raises(nsight.Unavailable, match="ERR_NVGPUCTRPERM"):
        nsight.parse("==ERROR== ERR_NVGPUCTRPERM\n==PROF== Disconnected")
