from fuseline.tools.cli import app

app(prog_name="fuseline")
