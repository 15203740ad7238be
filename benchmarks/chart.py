"""One contest's times as a bar chart, in SVG."""

from html import escape

_WIDTH, _MARGIN = 720, 20
_BARS_LEFT, _BARS_TOP, _LONGEST_BAR = 190, 76, 330
_ROW_HEIGHT, _BAR_HEIGHT = 32, 20
_OURS, _PEER, _INK, _FAINT_INK = "#4f43dd", "#8c959f", "#1f2328", "#59636e"


def bar_chart(title, note, seconds):
    """`seconds` is by contender, with ours first. The bars start at zero, the quickest on top."""
    ours = next(iter(seconds))
    names = sorted(seconds, key=seconds.get)
    height = _BARS_TOP + len(names) * _ROW_HEIGHT + _MARGIN // 2
    spoken = ", ".join(f"{name} {seconds[name]:.1f} s" for name in names)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" role="img" fill="{_INK}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="14">',
        f"<title>{escape(title)}</title>",
        f"<desc>{escape(spoken)}. {escape(note)}</desc>",
        # An image cannot see the theme of the page that shows it, so it brings its own ground.
        f'<rect width="{_WIDTH}" height="{height}" rx="8" fill="#fff"/>',
        _text(title, _MARGIN, 32, 'font-size="17" font-weight="bold"'),
        _text(note, _MARGIN, 54, f'font-size="13" fill="{_FAINT_INK}"'),
    ]
    for row, name in enumerate(names):
        top = _BARS_TOP + row * _ROW_HEIGHT
        length = _LONGEST_BAR * seconds[name] / max(seconds.values())
        figure = f"{seconds[name]:.1f} s"
        if name == ours:
            colour, weight = _OURS, 'font-weight="bold"'
        else:
            colour, weight = _PEER, 'font-weight="normal"'
            figure += f" ({seconds[name] / seconds[ours]:.1f}x our time)"
        lines += [
            _text(name, _BARS_LEFT - 10, top + 15, f'text-anchor="end" {weight}'),
            f'<rect x="{_BARS_LEFT}" y="{top}" width="{length:.1f}" height="{_BAR_HEIGHT}" '
            f'fill="{colour}"/>',
            _text(figure, _BARS_LEFT + length + 8, top + 15, weight),
        ]
    return "\n".join([*lines, "</svg>\n"])


def _text(words, x, y, attributes):
    return f'<text x="{x:.0f}" y="{y}" {attributes}>{escape(words)}</text>'
