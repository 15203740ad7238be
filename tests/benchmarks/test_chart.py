"""The chart that `make bench` draws, here from made-up times."""

from xml.etree import ElementTree

import pytest

from benchmarks.chart import bar_chart


def test_the_bars_are_to_scale_and_say_their_times():
    times = {"ours": 2.0, "slow & <sure>": 10.0, "quick": 1.0}

    chart = ElementTree.fromstring(bar_chart("Rows", "A note.", times))

    _ground, *bars = chart.findall("{*}rect")
    widths = [float(bar.get("width")) for bar in bars]
    assert [width / widths[0] for width in widths] == pytest.approx([1, 2, 10])
    assert bars[0].get("fill") == bars[2].get("fill") != bars[1].get("fill")
    assert [text.text for text in chart.findall("{*}text")[2:]] == [
        *("quick", "1.0 s (0.5x our time)"),
        *("ours", "2.0 s"),
        *("slow & <sure>", "10.0 s (5.0x our time)"),
    ]
    assert chart.findtext("{*}desc") == "quick 1.0 s, ours 2.0 s, slow & <sure> 10.0 s. A note."
