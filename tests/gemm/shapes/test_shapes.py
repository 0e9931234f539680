import re

import pytest

import tilewright as tw
from tilewright.gemm.shapes import read_shapes
from tilewright.gemm.shapes.shape import Options
from tilewright.runtime.registry import open_device


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "shapes.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_shapes(tmp_path / "shapes.csv")

    return read


@pytest.fixture
def problems(read):
    def problems(names, *rows, **options):
        """Of 64 x 32 x 16, with further columns."""
        shapes = read(f"m,n,k,{names}\n" + "".join(f"64,32,16,{row}\n" for row in rows))
        catalogues = shapes.catalogues(Options(**options), open_device("cpu").info)
        return [catalogue.problem for each in catalogues for catalogue in each]

    return problems


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n1,2,3\n40,50,60\n",
        "1,2,3\n40,50,60\n1,2,3",
        '\ufeffK;Name;M;N\r\n\r\n3;"up; left";1;2\r\n60;down;40;50\r\n;;;\r\n',
        "# a model\n m , n , k ,\n1, 2, 3,\n\n# more\n40, 50, 60,\n",
        "m\tn\tk\tnote\n1\t2\t3\n40\t50\t60\tlast\n",
        "# m,k,n\n1,3,2\n40,60,50\n",
        "1.000e+00 2.000e+00 3.000e+00\n4.000e+01 5.000e+01 6.000e+01\n",
        "# m k n\n1 3 2.0\n40 60 50\n",
        "# m n k of a model\n1 2 3\n40 50 60\n",
        "#,m,n,k\n#1,1,2,3\n# a note\n2,40,50,60\n",
        "1 2 3\n 40   50 60 \n",
        "Decoder layers,,\nExported 2024-01-05,by Ann,\n\nm,n,k\n1,2,3\nFeed-forward,,\n40,50,60\nThe end\n",
        "Layers, by size; all of them\nm\tn\tk\n1\t2\t3\n40\t50\t60\n",
        "Decoder layers\n1,2,3\n40,50,60\n",
        "sep=;\r\nm;n;k\r\n1,0;2,00;3\r\n40;50;60\r\n",
        "sep=:\n1:2:3\n40:50:60\n",
        "m,n,k  # sizes, in order\n1,2,3  # decode, one token\n40,50,60,# prefill\n",
        "1,2,3 # a; b; c; d\n40,50,60#last\n",
        "layer #,m,n,k\nup #1,1,2,3\nup #2,40,50,60\n",
        ",,M (rows),,N,K,\n,,1,,2,3,\n,,40,,50,60,\n",
        "M (tokens),N (batch),K [in features]\n1,2,3\n40,50,60\n",
        "layer,m,n,k\nproj\u00d72 \u00e9,1,2,3\nup,40,50,60\n".encode("cp1252"),
        ",1,2,3\n,40,50,60\n",
        "m,n,k\n1,2,3\n\nk,n,m\n60,50,40\n",
        "| m | n | k |\n|---|---|---|\n| 1 | 2 | 3 |\n| 40 | 50 | 60 |\n",
    ],
)
def test_a_list_of_shapes_reads_as_people_save_it(read, text):
    assert [shape.sizes for shape in read(text).shapes] == [(1, 2, 3), (40, 50, 60)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no shapes"),
        (b"m,n,k\n#DIV/0!,2,3\n4,5,6\n", "line 2: m must be"),
        (b"name;m;n;k\nup;1;3.200;3\n", "line 2: n must be"),
        (b"name,m,n,k\nup,1,2,3\nTotal,1,2,3\n", "line 3: it is a total"),
        (b"m;n;k\n1;2,000;3\n", "line 2: n .* comma may mark thousands or decimals"),
        (b"m,n,k\n1,1.02E+03,3\n", "line 2: n .* rounded"),
        (b"m,n,k,note\n8,1,024,32\n", "line 2: k .* no quotes"),
        (b"m,n,k\n1,,3\n", "line 2: n must be"),
        (b"rows,depth,columns\n1,2,3\n", "line 1.*header"),
        (b"up,1,2,3\nname,m,n,k\ndown,4,5,6\n", "line 1.*header"),
        (b"m,n,k\n1,2,3\nup 4x5x6\n", "line 3.*1 values"),
        (b"m,n,k,M\n1,2,3,4\n", "'m' and 'M' give the same thing"),
        (b"".join(b"%d,1,1\n" % m for m in range(1, 10_002)), "limit is 10,000"),
        (b"m,n,k\n", "no shapes"),
        (b"m,n\n1,2\n", "line 1.*header"),
        (b"1,2,3,4\n", "line 1.*header"),
        (b"m,n,k\n1,2,3\n1,024,5,6\n", "line 3.*4 values"),
        (b"m,n,k\n1,2\n", "line 2.*2 values"),
        (b"m,n,k\n1,0,3\n", "line 2: n must be"),
        (b"m,n,k\n1,2,3.5\n", "line 2: k must be"),
        (b'm,n,k,name\n1,2,3,"open\n4,5,6,x\n', "line 3"),
        ("m,n,k\n1,2,3\n".encode("utf-16"), "UTF-16"),
        (b"m (x1000),n,k\n1,2,3\n", "line 1: .* multiplier"),
        (b"m,n,k [in thousands]\n1,2,3\n", "line 1: .* multiplier"),
        (b"m,n,k,batch\n" + b"".join(b"%d,1,1,65535\n" % m for m in range(1, 301)), "limit is 4,000,000"),
        (b"1,2,3\n" * 200_000, "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_list_of_shapes_is_refused_with_the_line(read, content, message):
    with pytest.raises(tw.FileError, match=message):
        read(content)


@pytest.mark.parametrize(
    "size",
    ["1,024", "1 024", "1\u202f024", "1'024", "1_024", "1,024.00", "1.024,00", "1024.000", "1.024E+03"],
)
@pytest.mark.parametrize("separator", ",;\t")
def test_spellings_of_a_size(read, size, separator):
    assert read(separator.join(["8", f'"{size}"', "32"])).shapes[0].sizes == (8, 1024, 32)


@pytest.mark.parametrize(
    ("names", "row", "operands"),
    [
        ("Data Type", "torch.bfloat16", "bf16:row bf16:row bf16:row"),
        ("precision", "INT8", "int8:row int8:row int32:row"),
        ("type,out_dtype", "half,float", "fp16:row fp16:row fp32:row"),
        ("Atype,Btype,Ctype", "CUDA_R_8U,CUDA_R_8I,CUDA_R_16F", "u8:row int8:row fp16:row"),
        ("A,B,C,accum", "f32:column,f32:row,f32:column,f32", "fp32:column fp32:row fp32:column"),
        ("transa,transb", "T,N", "fp16:column fp16:row fp16:row"),
        ("a_t,b_t", "false,true", "fp16:row fp16:column fp16:row"),
        ("layout,dtype", "NT,bf16", "bf16:row bf16:column bf16:row"),
        ("layout (B),dtype [out]", "column,fp32", "fp16:row fp16:column fp32:row"),
        ("dtype (weights),dtype (A)", "int8,u8", "u8:row int8:row int32:row"),
        ("is_trans_a,adjoint_b", "1,false", "fp16:column fp16:row fp16:row"),
        ("lhs_t,rhs_t,type", "0,1,sgemm", "fp32:row fp32:column fp32:row"),
        ("layout_b", "zN", "fp16:row fp16:zN fp16:row"),
        (
            "order,opA,opB,lda,ldb,ldc,alpha,beta,computeType",
            "col,CUBLAS_OP_T,CUBLAS_OP_N,16,16,64,1.0,0,CUBLAS_COMPUTE_32F",
            "fp16:row fp16:column fp16:column",
        ),
        ("batch,groups,bias,dtype", "1,1,False,", "fp16:row fp16:row fp16:row"),
    ],
)
def test_types_transposes_and_layouts_are_honoured(problems, names, row, operands):
    (problem,) = problems(names, row)
    assert " ".join(map(str, problem.operands)) == operands
    assert problem.products == ((64, 32, 16),)


def test_transposes_apply_to_the_options_layouts(problems):
    (problem,) = problems("trans", "TN", operands=("bf16:row", None, "fp32:column"))
    assert list(map(str, problem.operands)) == ["bf16:column", "bf16:column", "fp32:column"]


def test_rows_are_the_same_only_if_their_products_are(problems):
    found = problems("dtype,name", "fp16,up", "bf16,up", "half,down")
    assert [problem.a.dtype for problem in found] == ["fp16", "bf16"]


@pytest.mark.parametrize("name", ["batch", "Batch Count", "batch_size", "B", "L"])
def test_a_batch_is_that_many_whole_products(problems, name):
    (problem,) = problems(name, "24")
    assert problem.products == ((64, 32, 16),) * 24


def test_a_column_of_groups_gives_the_group_count(problems):
    assert [each.groups for each in problems("group_count", "4", "2", kernels="slice_m")] == [4, 2]


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("dtype", "fp64", {}),
        ("type", "tf32", {}),
        ("dtype", "bf16", {"operands": ("fp16:row", None, None)}),
        ("transa", "maybe", {}),
        ("layout", "diagonal", {}),
        ("batch", "4", {"kernels": "gelu"}),
        ("groups", "4", {}),
        ("groups", "4", {"kernels": "slice_m", "group_count": 8}),
        ("alpha", "0.5", {}),
        ("beta", "1", {}),
        ("lda", "64", {}),
        ("activation", "relu", {}),
        ("compute_type", "f16", {}),
        ("sparsity", "2:4", {}),
        ("config", "w4a16", {}),
        ("mode", "TN", {}),
        ("trans_x", "false", {}),
        ("transW", "1", {}),
        ("adj_y", "true", {}),
        ("a_row_major", "0", {}),
        ("format", "column", {}),
        ("use_bf16", "True", {}),
        ("routine", "dgemm", {}),
        ("type", "complex", {}),
        ("type", "q4_0", {}),
        ("type", "d", {}),
        ("layout (second)", "column", {}),
    ],
)
def test_what_cannot_run_is_refused_by_name(problems, name, value, options):
    with pytest.raises(tw.FileError, match=rf"line \d: its column '{re.escape(name)}'"):
        problems(name, value, **options)


@pytest.mark.parametrize(
    "column",
    [
        "type qkv up",
        "op fc1 c4",
        "id C4",
        "block s7 s8",
        "model_scale 7B",
        "quantile 0.5",
        "L 0 1 2",
        "fp16_ms 3",
    ],
)
def test_a_label_is_not_mistaken_for_a_part_of_the_product(problems, column):
    assert problems(*column.split()) == problems("name", "up")


def test_labels_and_titles_are_named_as_they_are_passed_over(read):
    notes = read("All in bf16\nlayer,type,m,n,k,calls\nfp16 head,attention,1,2,3,32\n").notes
    assert "'layer', 'type', 'calls'" in notes[0]
    assert "'All in bf16'" in notes[1]
    assert not read("m,n,k,dtype\n1,2,3,bf16\n").notes
