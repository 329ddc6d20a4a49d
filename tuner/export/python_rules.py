"""A rule as Python source. It is rebuilt from its vetted tree, so nothing that a user wrote is pasted in."""

import ast

from tuner.core.expression import Expression

_FUNCTIONS = {
    "cdiv": "(-(-{0} // {1}))",
    "log2": "log2({0})",
    "next_power_of_2": "2 ** ceil(log2(max({0}, 1)))",
}
_EQUALITY: dict[type, ast.cmpop] = {ast.Is: ast.Eq(), ast.IsNot: ast.NotEq()}


def python_rule(rule: Expression) -> str:
    """A lambda of one dict, which holds the parameters, the dimensions and the card's facts."""
    return f"lambda v: {ast.unparse(_Translator().visit(_parse(rule.text)))}"


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


class _Translator(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return _parse(f"v[{node.id!r}]")

    def visit_Call(self, node: ast.Call) -> ast.expr:
        name, arguments = ast.unparse(node.func), [f"({ast.unparse(self.visit(each))})" for each in node.args]
        return _parse(_FUNCTIONS[name].format(*arguments) if name in _FUNCTIONS else f"{name}({', '.join(arguments)})")

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        node.ops = [_EQUALITY.get(type(op), op) for op in node.ops]
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return _parse(f"bool({ast.unparse(self.generic_visit(node))})")  # Python's own gives an operand
