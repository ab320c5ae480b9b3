import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime loads: no test reaches another host
