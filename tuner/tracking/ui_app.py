"""MLflow's server with one script added to its page: the plugin behind `mlflow server --app-name tuner`.

MLflow's UI shows a shared view only until a reload or Back. The script makes the tuner's view the browser's own.
"""

from importlib.resources import files
from pathlib import Path
from typing import Any


def create_app() -> Any:
    # `mlflow server` imports this module before it has set up the environment that these imports read.
    from flask import request
    from mlflow.server import app
    from mlflow.server.fastapi_app import create_fastapi_app

    script = (files(__package__) / "keep_view.js").read_text("utf-8")

    def index() -> str | None:
        if request.endpoint != "serve":
            return None
        page = Path(app.static_folder or "", "index.html").read_text("utf-8")
        return page.replace("</head>", f"<script>{script}</script></head>", 1)

    app.before_request(index)
    return create_fastapi_app(app)
