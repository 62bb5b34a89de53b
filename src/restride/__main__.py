from restride.cli import app

app(prog_name="restride")
