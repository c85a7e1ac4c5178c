import sys

if __name__ == "__main__":
    # `python -m` puts the working folder first, where a user's random.py would replace the standard library's.
    if not sys.flags.safe_path and not __file__.startswith(f"{sys.path[0]}/lorafit/"):
        del sys.path[0]
    from lorafit.cli.main import app

    app(prog_name="lorafit")
