"""Redraw the images from the code on the pages that show them: python docs/images/make.py [PAGE]...

An image is the last figure of the Python block that comes before it.
"""

import re
import shutil
import sys
from contextlib import chdir, redirect_stdout
from io import BytesIO, StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from matplotlib import pyplot
from PIL import Image

DOCS = Path(__file__).resolve().parents[1]
PART = re.compile(r"^```python\n(.*?)^```$|\]\((?:\.\./)?(images/[\w-]+\.png)\)", re.MULTILINE | re.DOTALL)
PAGES = ["tutorial.md", "plots.md", "difference-in-differences.md", *sorted(DOCS.glob("studies/*.md"))]

pyplot.switch_backend("agg")
for page in sys.argv[1:] or PAGES:
    namespace = {}
    with TemporaryDirectory() as directory, chdir(directory), redirect_stdout(StringIO()):
        shutil.copy(DOCS / "studies/factors.csv", directory)
        for code, image in PART.findall((DOCS / page).read_text(encoding="utf-8")):
            if code:
                pyplot.close("all")
                exec(code, namespace)
            else:
                pyplot.savefig(buffer := BytesIO(), dpi=110)
                Image.open(buffer).convert("RGB").quantize(96, Image.Quantize.FASTOCTREE).save(
                    DOCS / image, optimize=True
                )
