import nbformat
import synthetic
from nbclient import NotebookClient


def test_each_view_displays_once_with_and_without_pyplot(tmp_path):
    synthetic.healthy().save(tmp_path / "record.npz")
    cells = [
        ("import grad_plugins as gp; record = gp.Record.load('record.npz')", None),
        ("gp.summary(record)", "text/html"),
        ("gp.sonify(record)", "text/html"),
        ("gp.plot_flow(record)", "image/png"),
        ("from matplotlib import pyplot; pyplot.close(pyplot.figure())", None),
        ("gp.plot_history(record)", "image/png"),
        ("gp.plot_flow(record).show()", "image/png"),
        ("pass", None),
    ]
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code, _ in cells])
    NotebookClient(book, resources={"metadata": {"path": tmp_path}}).execute()
    for cell, (code, kind) in zip(book.cells, cells, strict=True):
        shown = [output.data for output in cell.outputs if "data" in output]
        assert [kind in data for data in shown] == [True] * bool(kind), code
