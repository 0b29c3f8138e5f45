"""What qir knows of TFLite's `schema.fbs`, for reading such files and for writing them.

A table's fields are declared in the order of their slots, as `name:type` or `name:type=default`.
A type is a NumPy scalar code such as `i4`, `text` or `table`, or one of these in brackets for a
vector. `-` is a slot that is not read.

A field is listed only if qir honours it, or if it cannot change a result. A tensor or an operator
that has any other is refused.
"""

from functools import cache
from typing import NamedTuple


class Field(NamedTuple):
    slot: int
    type: str
    default: int


@cache
def fields(declaration: str) -> dict[str, Field]:
    found = {}
    for slot, entry in enumerate(declaration.split()):
        if entry != "-":
            name, kind, default = (*entry.replace("=", ":").split(":"), "0")[:3]
            found[name] = Field(slot, kind, int(default))
    return found


MODEL = """version:u4 operator_codes:[table] subgraphs:[table] description:text buffers:[table]
    metadata_buffer:[i4] metadata:[table]"""
METADATA = "name:text buffer:u4"
BUFFER = "data:[u1] offset:u8 size:u8"
SUBGRAPH = "tensors:[table] inputs:[i4] outputs:[i4] operators:[table]"
TENSOR = """shape:[i4] type:i1 buffer:u4 name:text quantization:table is_variable:b1 sparsity:table
    shape_signature:[i4] has_rank:b1 variant_tensors:[table] external_buffer:u4"""
QUANTIZATION = """min:[f4] max:[f4] scale:[f4] zero_point:[i8] details_type:u1 details:table
    quantized_dimension:i4"""
BLOCKWISE = "scales:i4 zero_points:i4 block_size:i4 block_shape:[i4]"
SPARSITY = "traversal_order:[i4] block_map:[i4] dim_metadata:[table]"
DIMENSION = """format:i1 dense_size:i4 array_segments_type:u1 array_segments:table
    array_indices_type:u1 array_indices:table"""
OPERATOR_CODE = "deprecated_builtin_code:i1 custom_code:text version:i4=1 builtin_code:i4"
OPERATOR = """opcode_index:u4 inputs:[i4] outputs:[i4] builtin_options_type:u1 builtin_options:table
    custom_options:[u1] custom_options_format:i1 mutating_variable_inputs:[b1] intermediates:[i4]
    - - - - debug_metadata_index:i4=-1"""

# The members of unions, by their numbers.
QUANTIZATION_DETAILS = {1: "custom", 2: "blockwise", 3: "multi-axis"}
INDEX_VECTORS = {1: "values:[i4]", 2: "values:[u2]", 3: "values:[u1]"}

_FUSED = "fused_activation_function:i1"
_WINDOW = "padding:i1 stride_w:i4 stride_h:i4"
_DILATIONS = "dilation_w_factor:i4=1 dilation_h_factor:i4=1"
_HYBRID = "asymmetric_quantize_inputs:b1"  # qir keeps the inputs of a hybrid layer in float
_CORNERS = "align_corners:b1 half_pixel_centers:b1"
_MASKS = "begin_mask:i4 end_mask:i4 ellipsis_mask:i4 new_axis_mask:i4 shrink_axis_mask:i4"
_CELL = f"{_FUSED} cell_clip:f4 proj_clip:f4"
_OPTIONS = {
    # With state or a loop.
    "BIDIRECTIONAL_SEQUENCE_LSTM": (69, f"{_CELL} merge_outputs:b1 time_major:b1=1 {_HYBRID}"),
    "BIDIRECTIONAL_SEQUENCE_RNN": (70, f"time_major:b1 {_FUSED} merge_outputs:b1 {_HYBRID}"),
    "CALL_ONCE": (103, "init_subgraph_index:i4"),
    "LSTM": (14, f"{_CELL} kernel_type:i1 {_HYBRID}"),
    "RNN": (7, f"{_FUSED} {_HYBRID}"),
    "SVDF": (6, f"rank:i4 {_FUSED} {_HYBRID}"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (
        71,
        f"{_CELL} time_major:b1 {_HYBRID} diagonal_recurrent_tensors:b1",
    ),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (31, f"time_major:b1 {_FUSED} {_HYBRID}"),
    "VAR_HANDLE": (111, "container:text shared_name:text"),
    "WHILE": (93, "cond_subgraph_index:i4 body_subgraph_index:i4"),
    # The rest.
    "ADD": (11, f"{_FUSED} pot_scale_int16:b1=1"),
    "ARG_MAX": (40, "output_type:i1"),
    "ARG_MIN": (57, "output_type:i1"),
    "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D": (
        5,
        f"{_WINDOW} filter_width:i4 filter_height:i4 {_FUSED}",
    ),
    "BATCH_MATMUL": (101, f"adj_x:b1 adj_y:b1 {_HYBRID}"),
    "CAST": (37, "in_data_type:i1 out_data_type:i1"),
    "CONCATENATION": (10, f"axis:i4 {_FUSED}"),
    "CONV_2D": (1, f"{_WINDOW} {_FUSED} {_DILATIONS} quantized_bias_type:i1"),
    "CUMSUM": (102, "exclusive:b1 reverse:b1"),
    "DEPTHWISE_CONV_2D": (2, f"{_WINDOW} depth_multiplier:i4 {_FUSED} {_DILATIONS}"),
    "DEPTH_TO_SPACE": (94, "block_size:i4"),
    "DIV": (29, _FUSED),
    "FULLY_CONNECTED": (
        8,
        f"{_FUSED} weights_format:i1 keep_num_dims:b1 {_HYBRID} quantized_bias_type:i1",
    ),
    "GATHER": (23, "axis:i4 batch_dims:i4"),
    "GELU": (116, "approximate:b1"),
    "L2_NORMALIZATION": (12, _FUSED),
    "LEAKY_RELU": (75, "alpha:f4"),
    "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM": (27, "keep_dims:b1"),
    "MIRROR_PAD": (77, "mode:i1"),
    "MUL": (21, _FUSED),
    "ONE_HOT": (61, "axis:i4"),
    "PACK": (59, "values_count:i4 axis:i4"),
    "RESHAPE": (17, "new_shape:[i4]"),
    "RESIZE_BILINEAR": (15, f"new_height:i4 new_width:i4 {_CORNERS}"),
    "RESIZE_NEAREST_NEIGHBOR": (74, _CORNERS),
    "SHAPE": (55, "out_type:i1"),
    "SOFTMAX": (9, "beta:f4"),
    "SPACE_TO_DEPTH": (19, "block_size:i4"),
    "SPLIT": (35, "num_splits:i4"),
    "SPLIT_V": (79, "num_splits:i4"),
    "SQUEEZE": (30, "squeeze_dims:[i4]"),
    "STRIDED_SLICE": (32, f"{_MASKS} offset:b1"),
    "SUB": (28, f"{_FUSED} pot_scale_int16:b1=1"),
    "TRANSPOSE_CONV": (49, f"{_WINDOW} {_FUSED} quantized_bias_type:i1"),
    "UNPACK": (64, "num:i4 axis:i4"),
}
# For each operator that has options: their number in the union BuiltinOptions, and their fields.
OPTIONS = {kind: options for kinds, options in _OPTIONS.items() for kind in kinds.split()}


def _enum(names: str) -> dict[int, str]:
    return dict(enumerate(names.split()))


TENSOR_TYPES = _enum("""
    FLOAT32 FLOAT16 INT32 UINT8 INT64 STRING BOOL INT16 COMPLEX64 INT8 FLOAT64 COMPLEX128 UINT64
    RESOURCE VARIANT UINT32 UINT16 INT4 BFLOAT16 INT2 UINT4 FLOAT8_E4M3FN FLOAT8_E5M2""")
OPERATORS = _enum("""
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS SKIP_GRAM
    CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER BATCH_TO_SPACE_ND
    SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM
    CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE
    SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW
    ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK
    REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR
    LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS
    WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG
    REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL
    BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT""")
