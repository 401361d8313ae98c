import ast
import inspect


def lines_of(function):
    """How many lines the body of a function has, as it is formatted, after its docstring."""
    body = ast.parse(inspect.getsource(function)).body[0].body
    return body[-1].end_lineno - body[1].lineno + 1
