"""A griffe extension that prepares rfx's docstrings for the site. In the source they stay plain, for `help()`."""

import re

import griffe

MODULES = ("rfx", "rfx.data", "rfx.testing", "rfx_torch", "rfx_tf", "rfx_jax")
DOCTEST = re.compile(r"(^>>> .*(?:\n.+)*)", re.M)
NAME = re.compile(r"(?<![`\[])`([\w.]+)`(?!`)")
#: A name in a package that may not be loaded yet. A strict build fails if there is no such name.
ELSEWHERE = re.compile(r"rfx_(torch|tf|jax)\.\w+")


class Docstrings(griffe.Extension):
    """Makes code blocks of doctests and links of public names, and hides what is private in a signature."""

    def on_package(self, *, pkg, loader, **_):
        loaded = loader.modules_collection
        modules = [loaded[path] for path in MODULES if path.partition(".")[0] in loaded.members]
        for module in modules:
            _prefer_functions_to_files(module)
        public = {path: thing for module in modules for path, thing in _public_in(module)}
        classes = {
            thing.final_target.path: path
            for path, thing in public.items()
            if thing.is_class and path == f"rfx.{thing.name}"  # only the classes of rfx itself show all their members
        }
        for each in _walk(pkg):
            if each.is_function:
                _hide_private_parameters(each)
            if each.docstring:
                own_class = classes.get(each.path) or (each.parent and classes.get(each.parent.path))
                scopes = [own_class, pkg.name, "rfx", "rfx.data", "rfx.testing"]
                each.docstring.value = _for_the_site(each, public, scopes)


def _prefer_functions_to_files(module):
    """Without running the code, griffe takes `from .call import call` to name the file."""
    for name in module.exports:
        member = module[name]
        if member.is_alias and member.is_module and name in member.members:
            module.set_member(name, griffe.Alias(name, member.final_target[name]))


def _public_in(module):
    for name in module.exports:
        yield f"{module.path}.{name}", module[name]
        members = module[name].all_members if module[name].is_class else {}
        yield from ((f"{module.path}.{name}.{key}", each) for key, each in members.items() if not key.startswith("_"))


def _walk(parent):
    yield parent
    for member in parent.members.values():
        if not member.is_alias:
            yield from _walk(member)


def _hide_private_parameters(function):
    function.parameters = griffe.Parameters(*[each for each in function.parameters if not each.name.startswith("_")])
    for parameter in function.parameters:
        if str(parameter.default).startswith("_"):
            parameter.default = None


def _for_the_site(owner, public, scopes):
    own = {owner.name, *[parameter.name for parameter in getattr(owner, "parameters", ())]}

    def link(match):
        name = match[1]
        paths = [name, *[f"{scope}.{name}" for scope in scopes if scope]]
        path = next((path for path in paths if path in public), name if ELSEWHERE.fullmatch(name) else None)
        return match[0] if path is None or name in own else f"[{match[0]}][{path}]"

    parts = DOCTEST.split(owner.docstring.value)  # prose and doctests in turn
    return "".join(f"```pycon\n{part}\n```" if i % 2 else NAME.sub(link, part) for i, part in enumerate(parts))
