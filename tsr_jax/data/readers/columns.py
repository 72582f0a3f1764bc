"""Maps the headings of a table to column roles, and parses the box columns."""

import re
from collections.abc import Mapping, Sequence

from tsr_jax.boxes import Box
from tsr_jax.errors import UserError

# Each role's normalized headings, in order of precedence.
FILE_HEADINGS = (
    *("file", "path", "filepath", "imagepath", "filename", "imagefile", "image", "imagename"),
    *("imagefilename", "img", "imgpath", "imgname", "fname", "imageurl", "imageid", "imgid"),
    "fileid",
)
ID_HEADINGS = ("id", "name")  # The file column, if there is no other.
LABEL_HEADINGS = (
    *("classid", "label", "class", "labelid", "classname", "category", "target", "labels"),
    *("labelname", "classlabel", "categoryid", "categoryname", "choice", "annotationtag"),
)
_HEADINGS_BY_ROLE = {
    "file": FILE_HEADINGS,
    "label": (*LABEL_HEADINGS, "sign", "signname", "signtype", "tag"),
    "split": ("split", "subset", "set"),
    "group": ("group", "groupid", "track", "trackid", "origintrack"),
}
_CORNERS = ("left", "top", "right", "bottom")
_CORNER_AND_SIZE = ("left", "top", "width", "height")
_CENTER_AND_SIZE = ("center_x", "center_y", "width", "height")
_ORIGINS = ("left top", "xmin ymin", "x0 y0", "x1 y1", "x y")
_CENTERS = ("xcenter ycenter", "centerx centery", "cx cy", "xc yc")
# With "w" and "h" present, "width" and "height" are the size of the image.
_SIZES = ("boxwidth boxheight", "w h", "width height")
_BOX_LAYOUTS = [
    (_CORNERS, "left top right bottom"),
    (_CORNERS, "xmin ymin xmax ymax"),
    (_CORNERS, "minx miny maxx maxy"),
    (_CORNERS, "x1 y1 x2 y2"),
    (_CORNERS, "x0 y0 x1 y1"),
    (_CORNERS, "xtl ytl xbr ybr"),
    (_CORNERS, "upperleftcornerx upperleftcornery lowerrightcornerx lowerrightcornery"),
    *((_CORNER_AND_SIZE, f"{origin} {size}") for size in _SIZES for origin in _ORIGINS),
    *((_CENTER_AND_SIZE, f"{center} {size}") for size in _SIZES for center in _CENTERS),
]
_BOX_HEADING = re.compile(r".*box(es)?|b?box.*|left|top|right|bottom|[xy](min|max|\d|center)")
# Columns that describe an image or an annotation and are never its label.
_METADATA_HEADING = re.compile(
    r"|(image|img)?(width|height|size)|[whxy]|roi[xy][12]|id|index|unnamed\d+"
    r"|annotator|annotationid|createdat|updatedat|leadtime|agreement"
)


def normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def is_metadata_heading(heading: str) -> bool:
    return bool(_METADATA_HEADING.fullmatch(normalize_heading(heading)))


def find_columns(header: Sequence[str]) -> dict[str, list[int]]:
    """The indices of the file, label, split and group columns. A heading may be repeated."""
    headings = list(map(normalize_heading, header))
    columns = {}
    for role, known_headings in _HEADINGS_BY_ROLE.items():
        if match := next((heading for heading in known_headings if heading in headings), None):
            columns[role] = [index for index, heading in enumerate(headings) if heading == match]
    return columns


def find_box_columns(header: Sequence[str], table_name: str) -> dict[str, list[int]]:
    """The indices of the box columns by role. GTSRB's "Roi" columns are not a box to crop."""
    headings = [
        re.sub(r"^(?:b|bnd|bounding)?box(?=width|height)", "box", heading)
        if heading.endswith(("width", "height"))
        else re.sub(r"^(?:b|bnd|bounding)?box(?=.)", "", heading)
        for heading in map(normalize_heading, header)
    ]
    for roles, layout in _BOX_LAYOUTS:
        if set(layout.split()) <= set(headings):
            return {
                role: [index for index, heading in enumerate(headings) if heading == expected]
                for role, expected in zip(roles, layout.split(), strict=True)
            }
    if box_headings := [text for text in header if _BOX_HEADING.fullmatch(normalize_heading(text))]:
        raise UserError(
            f"{table_name} has the box columns {', '.join(box_headings)}, whose meaning is "
            "ambiguous. Use left, top, right, bottom or x, y, width, height, in pixels."
        )
    return {}


def parse_box(cells: Mapping[str, str]) -> Box | None:
    """The inclusive box in `cells`, whose keys are column roles, or None if it is blank."""
    if "left" not in cells and "center_x" not in cells:
        return None
    roles = next(r for r in (_CORNERS, _CORNER_AND_SIZE, _CENTER_AND_SIZE) if {*r} <= cells.keys())
    texts = [cells[role] for role in roles]
    if not any(texts):
        return None
    # No box ends within 10 pixels of the origin, and a box of integers has no single fraction.
    has_separator = [bool(re.fullmatch(r"[1-9][.,]\d{3}", text)) for text in texts]
    is_integer = [text.isdecimal() for text in texts]
    if any(has_separator[2:]) or (
        roles != _CORNERS and any(has_separator) and sum(has_separator + is_integer) == 4
    ):
        raise UserError(f"the box {texts} has thousands separators; write 1024 for 1,024")
    try:
        values = [float(text.replace(",", ".")) for text in texts]
        if roles == _CENTER_AND_SIZE:
            values[:2] = values[0] - values[2] / 2, values[1] - values[3] / 2
        if roles != _CORNERS:
            values[2:] = values[0] + values[2] - 1, values[1] + values[3] - 1
        left, top, right, bottom = map(round, values)
    except ValueError, OverflowError:
        raise UserError(f"a box needs numbers for {', '.join(roles)}, not {texts}") from None
    if right - max(left, 0) < 2 or bottom - max(top, 0) < 2:
        raise UserError(f"the box {texts} is empty; give {', '.join(roles)} in pixels")
    return left, top, right, bottom
