"""How failures are told apart: by line, by invented values, and by what this compiler cannot check."""

import pytest
from helpers.checking import check_body, write

WIDTHS = "#if W == 2\nfloat2 v = 0;\n#elif W == 4\nfloat4 v = 0;\n#endif\nx[0] = v.x;\n"


def flags(count):
    return "".join(f"#ifdef F{n}\nx[{n}] = {n};\n#endif\n" for n in range(count))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("others", [0, 8])
def test_a_failure_that_needs_an_invented_value_comes_last_with_the_rule_that_ends_it(others, tmp_path):
    body = WIDTHS + flags(others) + "#ifdef A\nx[1] = nowhere;\n#endif"
    fault, invented = check_body(tmp_path, body, "clang").failures
    assert (fault.category, fault.macros, fault.rule) == ("fault", {"A": "1"}, None)
    assert (invented.category, invented.macros, invented.rule) == (
        "invented",
        {"W": "3"},
        "values.W = [2, 4]",
    )
    write(tmp_path / "tilewright.toml", invented.rule)
    assert [each.line for each in check_body(tmp_path, body, "clang").failures] == [fault.line]


def test_an_invented_value_that_compiles_is_crossed_with_everything(tmp_path):
    body = (
        "#if W == 2\nint v;\n#elif W == 4\nint v;\n#endif\n"
        + flags(8)
        + "#if defined F1 && !defined F2\nx[0] = v;\n#endif"
    )
    report = check_body(tmp_path, body, "clang")
    assert (report.variants, [each.macros for each in report.failures]) == (3 * 256, [{"W": "3", "F1": "1"}])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "body",
    [
        "#if N == 2\nx[0] = 1;\n#else\nx[0] = nowhere;\n#endif",
        "#if N <= 2\nint v;\n#endif\nx[0] = v;",
        "#if FAST == 1\nint v;\n#endif\nx[0] = v;",
    ],
)
def test_a_value_that_the_source_provides_for_is_not_called_invented(body, tmp_path):
    assert [each.category for each in check_body(tmp_path, body).failures] == ["fault"]


def test_one_faulty_line_is_one_finding(tmp_path):
    body = "#ifdef A\nint *v;\n#elif defined B\nstruct { int a; } v;\n#else\nfloat v;\n#endif\n"
    body += "x[0] = v * 2.f + v[1];"
    (failure,) = check_body(tmp_path, body, "clang").failures
    assert (failure.line, failure.count) == (9, 4)
    assert len(failure.also) >= 2


def test_every_use_of_a_type_whose_extension_is_off_is_one_finding(tmp_path):
    body = "#ifdef A\nhalf a;\nx[0] = *(global half *)x;\nhalf b[2];\n#endif"
    assert [each.macros for each in check_body(tmp_path, body, "clang").failures] == [{"A": "1"}]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("condition", "statement"),
    [
        ("NVIDIA", 'asm volatile("mov.u32 %0, %%laneid;" : "=r"(x[0]));'),
        ("NVIDIA", '__asm__("mov.f32 %0, 0;" : "=f"(x[0]));'),
        ("cl_qcom_dot_product8", "x[0] = qcom_dot8_acc(1, 2, 3);"),
        ("AMD", "x[0] = __builtin_amdgcn_readfirstlane(1);"),
        ("__opencl_c_work_group_collective_functions", "x[0] = work_group_reduce_add(1.f);"),
    ],
)
def test_a_vendors_own_code_is_listed_and_fails_nothing(condition, statement, tmp_path):
    report = check_body(tmp_path, f"#ifdef {condition}\n{statement}\n#endif", "clang")
    assert (report.ok, [each.line for each in report.uncheckable]) == (True, [3])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("statement", "settings"),
    [
        ("qcom_dot8_acc(1, 2, 3)", {"extensions": "fp16"}),
        ("work_group_reduce_add(1.f)", {}),
        ("arm_length", {}),
    ],
)
def test_what_the_device_cannot_have_is_a_failure(statement, settings, tmp_path):
    report = check_body(tmp_path, f"#ifdef A\nx[0] = {statement};\n#endif", "clang", **settings)
    assert ([each.line for each in report.failures], report.uncheckable) == ([3], [])


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("#ifndef Q\n#define F(a) sinn(a)\n#else\n#define F(a) qcom_sin(a)\n#endif\nx[1] = F(x[1]);", "sinn"),
        ("#ifdef Q\n#define F(a) sinn(a)\n#else\n#define F(a) qcom_sin(a)\n#endif\nx[1] = F(x[1]);", "sinn"),
        ('int n;\nasm("mov %0, 1;"\n: "=r"(n));\nasm("" : "=r"(n));\n#ifdef B\nx[1] = bad;\n#endif', "bad"),
        ("#ifdef A\nx[1] = bad; // Use asm here.\n#endif", "bad"),
        ("#ifdef A\nx[1] = qcom_sin(bad);\n#endif", "bad"),
        ("#ifdef RGB\nfloat img_load(void);\n#endif\nx[0] = img_load();", "img_load"),
        ("#ifdef cl_nv_pragma_unroll\natomic_addd(x, 1);\n#endif", "atomic_addd"),
    ],
)
def test_a_vendors_code_hides_no_fault(body, name, tmp_path):
    (failure,) = check_body(tmp_path, body, "clang").failures
    assert f"'{name}'" in failure.message
