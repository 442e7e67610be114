"""Run the notebooks in nbs/guide, and write them with their figures to docs/ as Markdown."""

import re
import tempfile
from pathlib import Path

import nbformat
from nbconvert import MarkdownExporter
from nbconvert.preprocessors import ExecutePreprocessor

import fastai_ckpt

ROOT = Path(__file__).parents[1]


def keep_what_reads_well(cell: nbformat.NotebookNode) -> None:
    """Keep what is printed, our summary and figures. Drop warnings, progress bars and results."""
    text, others = "", []
    shown = "text/markdown" if cell.source.startswith("show_doc(") else "image/png"
    for output in cell.outputs:
        if output.get("name") == "stdout":
            text += output.text
        elif output.get("name") == "stderr":
            text += "".join(re.findall(r"^fastai_ckpt: .*\n", output.text, re.MULTILINE))
        elif shown in output.get("data", {}):
            output.data.pop("text/html", None)
            others.append(output)
    text = re.sub(r"Exception occured in .*\n\t", "", text)  # fastai's note of the event
    cell.outputs = [nbformat.v4.new_output("stream", text=text)] * bool(text) + others


def as_shown(cell: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """The cell itself or, for a `show_doc`, just its text, without the internal module paths."""
    if not cell.source.startswith("show_doc("):
        return cell
    text = cell.outputs[0]["data"]["text/markdown"].removeprefix("---\n")
    path = re.split(r"[(,]", cell.source)[1].strip().removeprefix("ck.")
    text = re.sub(r"(#+) .*", rf"\1 {path}", text, count=1)  # even if it is inherited
    owner, _, member = path.partition(".")
    if isinstance(getattr(getattr(fastai_ckpt, owner, None), member, None), property):
        text = re.sub(r"def (\w+)\(\)->(.*):", r"\1: \2", text)
    return nbformat.v4.new_markdown_cell(re.sub(r"\b(?:[a-z_]+\.){2,}(?=[A-Z])", "", text))


def render(source: Path) -> None:
    """Write docs/NAME.md for nbs/guide/NN_NAME.ipynb."""
    name = source.stem.split("_", 1)[1].replace("_", "-")
    notebook = nbformat.read(source, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        ExecutePreprocessor(timeout=600).preprocess(notebook, {"metadata": {"path": scratch}})
    for cell in notebook.cells:
        if cell.cell_type == "code":
            keep_what_reads_well(cell)
    notebook.cells = [as_shown(cell) for cell in notebook.cells if "# | hide" not in cell.source]
    resources = {"unique_key": name, "output_files_dir": "figures"}
    text, resources = MarkdownExporter().from_notebook_node(notebook, resources)
    for old in ROOT.glob(f"docs/figures/{name}_*"):
        old.unlink()
    for path, content in resources["outputs"].items():
        (ROOT / "docs" / path).write_bytes(content)
    text = re.sub(r"\n{3,}", "\n\n", re.sub(r" +\n", "\n", text))
    header = f"<!-- Made from nbs/guide/{source.name} by scripts/regenerate. Edit that. -->\n"
    (ROOT / "docs" / f"{name}.md").write_text(header + text, encoding="utf-8")


if __name__ == "__main__":
    (ROOT / "docs/figures").mkdir(exist_ok=True)
    for guide in sorted(ROOT.glob("nbs/guide/*.ipynb")):
        render(guide)
