"""Kernel templates are compiled once, for all processes."""

import jinja2

from tilewright.runtime.templates import kernel_template


def test_a_template_is_compiled_again_only_if_its_text_or_options_change(own_cache, tmp_path, monkeypatch):
    compiled, compile_ = [], jinja2.Environment.compile
    monkeypatch.setattr(jinja2.Environment, "compile", lambda *args: compiled.append(1) or compile_(*args))
    path = tmp_path / "kernel.j2"

    def rendered(text, **options):
        path.write_text(text)
        kernel_template.cache_clear()
        return kernel_template(path, **options).render(n=2), len(compiled)

    assert rendered("{% if n %}\n{{ n }}{% endif %}") == ("2", 1)
    assert rendered("{% if n %}\n{{ n }}{% endif %}") == ("2", 1)
    assert rendered("{% if n %}\n{{ n }}{% endif %}", trim_blocks=False) == ("\n2", 2)
    assert rendered("{{ n + 1 }}") == ("3", 3)
