"""The graph compiler, and the models and sessions that run on it.

It knows no model format. A front end, such as `opdock.onnx`, gives it a `Source`. The folders follow a run:
`sizes`, `ir`, `passes`, `programs` and `running`. The modules beside them serve a user's calls.
"""
