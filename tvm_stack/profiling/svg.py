"""A few shapes as SVG. Text is escaped, so any name may be drawn."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

INK, FAINT, GRID = "#222222", "#666666", "#e2e2e2"
# Okabe and Ito's colours stay apart with any kind of colour blindness.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_NOT_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")


class Drawing:
    def __init__(self, width: int, height: int) -> None:
        self._root = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
        self._root.attrib |= {"width": str(width), "height": str(height)}
        self._root.attrib |= {"font-family": "Helvetica, Arial, DejaVu Sans, sans-serif", "font-size": "12"}
        self.add("rect", width=width, height=height, fill="white")  # for pages with a dark theme

    def add(self, tag: str, tooltip: str = "", **attributes: float | str) -> Element:
        """An underscore in an attribute's name stands for a hyphen."""
        values = {
            name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 2):g}"
            for name, value in attributes.items()
        }
        element = SubElement(self._root, tag, values)
        if tooltip:
            SubElement(element, "title").text = _NOT_XML.sub(" ", tooltip)
        return element

    def line(
        self, x1: float, y1: float, x2: float, y2: float, color: str = INK, **style: float | str
    ) -> None:
        self.add("line", "", x1=x1, y1=y1, x2=x2, y2=y2, stroke=color, **style)

    def text(
        self, x: float, y: float, text: str, anchor: str = "start", color: str = INK, **style: float | str
    ) -> None:
        self.add("text", "", x=x, y=y, text_anchor=anchor, fill=color, **style).text = _NOT_XML.sub(" ", text)

    def __str__(self) -> str:
        return tostring(self._root, encoding="unicode") + "\n"
