"""The comparison as an SVG: a panel of bars for each workload."""

from html import escape

PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 440, 120, 250, 19
COLOURS = {"Floor": "#c9ced6", "Treadle": "#1a7f5a", "Treadle, journal": "#6cbf9f"}


def rounded(figure):
    return f"{figure:,.0f}" if figure >= 100 else f"{figure:.1f}" if figure >= 10 else f"{figure:.2f}"


def panel(title, figures):
    yield f'<text y="14" font-weight="600">{escape(title)}</text>'
    for place, (name, figure) in enumerate(figures.items()):
        top, width = 26 + place * ROW_HEIGHT, max(1, BAR_WIDTH * figure / max(figures.values()))
        colour = COLOURS.get(name, "#7c8696")
        yield f'<text x="{LABEL_WIDTH - 8}" y="{top + 11}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="14" rx="2" fill="{colour}"/>'
        yield f'<text x="{LABEL_WIDTH + width + 6:.1f}" y="{top + 11}">{rounded(figure)}</text>'


def draw(medians):
    height = 48 + ROW_HEIGHT * max(map(len, medians.values()))
    size = f'width="{2 * PANEL_WIDTH + 20}" height="{height * -(-len(medians) // 2) + 20}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="#fff"/>',
    ]
    for place, (title, figures) in enumerate(medians.items()):
        corner = f"{16 + place % 2 * PANEL_WIDTH},{16 + place // 2 * height}"
        lines += [f'<g transform="translate({corner})">', *panel(title, figures), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
