"""Winners in MLflow."""
