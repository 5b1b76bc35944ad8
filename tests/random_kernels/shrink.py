"""Cuts a failing program down, for as long as it fails in the same way."""

import ast

from .check import evaluate


def _smaller(text):
    """The program without one statement, or with a body in place of its statement, or with one argument fewer."""
    for position in reversed(range(sum(1 for _ in _bodies(ast.parse(text))))):
        for change in (_remove, _unwrap, _drop_keyword, _skip_step):
            tree = ast.parse(text)
            body, index = list(_bodies(tree))[position]
            if change(body, index):
                yield position, ast.unparse(tree)


def _bodies(tree):
    def walk(body):
        for index, statement in enumerate(body):
            yield body, index
            for inner in ("body", "orelse"):
                yield from walk(getattr(statement, inner, []))

    return walk(_kernel(tree).body)


def _kernel(tree):
    return next(node for node in tree.body if isinstance(node, ast.FunctionDef))


def _remove(body, index):
    old = body.pop(index)
    if not body:
        body.append(ast.Pass())
    is_step = isinstance(old, ast.Assign) and ast.unparse(old).startswith("i")  # a `while` loop needs it to end
    return not is_step and not (isinstance(old, ast.Pass) and isinstance(body[0], ast.Pass))


def _unwrap(body, index):
    inner = getattr(body[index], "body", None)
    body[index : index + 1] = inner or []
    return inner


def _drop_keyword(body, index):
    call = getattr(body[index], "value", None)
    return isinstance(call, ast.Call) and call.keywords and call.keywords.pop()


def _skip_step(body, index):
    """`b = f(a)` becomes `b = a`."""
    statement = body[index]
    if not isinstance(statement, ast.Assign) or isinstance(statement.value, ast.Name):
        return False
    names = [node for node in ast.walk(statement.value) if isinstance(node, ast.Name) and node.id.startswith("v")]
    statement.value = names[0] if names else None
    return names


def _without_unused_arguments(text):
    tree = ast.parse(text)
    kernel = _kernel(tree)
    used = {node.id for node in ast.walk(kernel) if isinstance(node, ast.Name)}
    kernel.args.args = [argument for argument in kernel.args.args if argument.arg in used]
    table = next(node for node in ast.walk(tree) if isinstance(node, ast.Dict))
    kept = [(key, value) for key, value in zip(table.keys, table.values) if key.value in used]
    table.keys = [key for key, _ in kept]
    table.values = [value for _, value in kept]
    return ast.unparse(tree) + "\n"


def _is_valid(text):
    try:
        evaluate(text)
    except Exception:
        return False
    return True


def shrink(text, still_fails):
    """One sweep, from the last statement to the first, so that a variable's readers go before it does."""
    limit = float("inf")
    while True:
        candidates = ((at, each) for at, each in _smaller(text) if at <= limit)
        found = next(((at, each) for at, each in candidates if _is_valid(each) and still_fails(each)), None)
        if found is None:
            return _without_unused_arguments(text)
        limit, text = found
