/* EmberVaultPull and EmberVaultPush: tensors in, one call through an ev_port, tensors out.
 *
 *   order    a resource that is never touched; TensorFlow runs ops that share it in program order
 *   port     [address of an ev_port, bytes in a pulled row]
 *   values   pull: the anchor, of shape (0, dim), which takes the gradient; push: the gradients
 *   ids      any shape
 *   rate     push only: the learning rate, or NaN for the table's own
 *   offsets  absent, or the bounds of the bags to pool */
#include <math.h>
#include <stdlib.h>

#include "port.h"
#include "tf_api.h"

enum { ORDER, PORT, VALUES, IDS, PULL_OFFSETS, RATE = PULL_OFFSETS, PUSH_OFFSETS, INPUTS_MAX };
enum { RANK_MAX = 32 };

static tf_api tf;

typedef struct {
    int32_t combiner;
    int32_t skip_zero;
} attributes;

typedef struct {
    tf_context *context;
    tf_status *status;
    tf_tensor *inputs[INPUTS_MAX];
    const ev_port *port;
    size_t row_bytes;
    ev_batch batch;
    int64_t rows; /* One a bag, or one an id. */
} call;

static bool ok(const tf_status *status) { return tf.GetCode(status) == TF_OK; }

static bool require(call *c, bool condition, const char *message)
{
    if (!condition) tf.SetStatus(c->status, TF_INVALID_ARGUMENT, message);
    return condition;
}

static int64_t int64_count(const tf_tensor *tensor)
{
    return (int64_t)(tf.TensorByteSize(tensor) / sizeof(int64_t));
}

static bool bags_cover_ids(const ev_batch *batch)
{
    if (batch->bags < 0 || batch->offsets[0] != 0) return false;
    for (int64_t bag = 0; bag < batch->bags; bag++)
        if (batch->offsets[bag] > batch->offsets[bag + 1]) return false;
    return batch->offsets[batch->bags] == batch->count;
}

static bool begin(call *c, const attributes *pooling, int offsets_input)
{
    int count = tf.NumInputs(c->context);
    if (!require(c, count <= offsets_input + 1, "pass one offsets tensor at most")) return false;
    for (int i = PORT; i < count; i++) {
        tf.GetInput(c->context, i, &c->inputs[i], c->status);
        if (!ok(c->status)) return false;
    }
    if (!require(c, int64_count(c->inputs[PORT]) == 2, "not the port of a table")) return false;
    const int64_t *port = tf.TensorData(c->inputs[PORT]);
    c->port = (const ev_port *)(intptr_t)port[0];
    c->row_bytes = (size_t)port[1];
    c->batch.ids = tf.TensorData(c->inputs[IDS]);
    c->rows = c->batch.count = int64_count(c->inputs[IDS]);
    if (count == offsets_input) return true;

    c->batch.offsets = tf.TensorData(c->inputs[offsets_input]);
    c->rows = c->batch.bags = int64_count(c->inputs[offsets_input]) - 1;
    c->batch.combiner = (ev_combiner)pooling->combiner;
    c->batch.has_padding = pooling->skip_zero;
    return require(c, bags_cover_ids(&c->batch), "offsets must rise from 0 to the number of ids");
}

static void report(call *c, ev_status result)
{
    static const int codes[] = {
        [EV_INVALID] = TF_INVALID_ARGUMENT, [EV_NO_MEMORY] = TF_RESOURCE_EXHAUSTED,
        [EV_IO] = TF_UNKNOWN,               [EV_CORRUPT] = TF_DATA_LOSS,
        [EV_REFUSED] = TF_FAILED_PRECONDITION,
    };
    if (result == EV_OK) return;
    int code = result <= EV_REFUSED ? codes[result] : TF_UNKNOWN;
    tf.SetStatus(c->status, code, c->port->last_error());
}

static void end(call *c)
{
    for (int i = 0; i < INPUTS_MAX; i++)
        if (c->inputs[i]) tf.DeleteTensor(c->inputs[i]);
    if (!ok(c->status)) tf.OpKernelContext_Failure(c->context, c->status);
    tf.DeleteStatus(c->status);
}

static void pull_rows(call *c)
{
    const tf_tensor *anchor = c->inputs[VALUES];
    int type = tf.TensorType(anchor);
    int64_t dim = tf.NumDims(anchor) == 2 ? tf.Dim(anchor, 1) : 0;
    size_t row_bytes = (size_t)dim * (type == TF_DOUBLE ? sizeof(double) : sizeof(float));
    if (!require(c, row_bytes == c->row_bytes, "the anchor does not match the table")) return;
    int rank = c->batch.offsets ? 1 : tf.NumDims(c->inputs[IDS]);
    if (!require(c, rank < RANK_MAX, "ids may have 31 axes at most")) return;

    int64_t shape[RANK_MAX];
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = c->batch.offsets ? c->rows : tf.Dim(c->inputs[IDS], axis);
    shape[rank] = dim;
    size_t bytes = (size_t)c->rows * row_bytes;
    tf_tensor *rows = tf.AllocateOutput(c->context, 0, type, shape, rank + 1, bytes, c->status);
    if (!ok(c->status)) return;
    report(c, c->port->pull(c->port->context, &c->batch, tf.TensorData(rows)));
    tf.DeleteTensor(rows);
}

static void push_gradients(call *c)
{
    bool fits = tf.TensorByteSize(c->inputs[VALUES]) == (size_t)c->rows * c->row_bytes;
    if (!require(c, fits, "pass one gradient for each row that was pulled")) return;
    bool scalar = tf.TensorByteSize(c->inputs[RATE]) == sizeof(double);
    if (!require(c, scalar, "the learning rate must be one number")) return;

    double rate = *(const double *)tf.TensorData(c->inputs[RATE]);
    ev_update update = {
        .grads = tf.TensorData(c->inputs[VALUES]),
        .learning_rate = rate,
        .has_learning_rate = !isnan(rate),
    };
    report(c, c->port->push(c->port->context, &c->batch, &update));
}

static void compute_pull(void *kernel, tf_context *context)
{
    call c = {.context = context, .status = tf.NewStatus()};
    if (begin(&c, kernel, PULL_OFFSETS)) pull_rows(&c);
    end(&c);
}

static void compute_push(void *kernel, tf_context *context)
{
    call c = {.context = context, .status = tf.NewStatus()};
    if (begin(&c, kernel, PUSH_OFFSETS)) push_gradients(&c);
    end(&c);
}

static void *create_kernel(tf_construction *construction)
{
    tf_status *status = tf.NewStatus();
    attributes *kernel = calloc(1, sizeof *kernel);
    if (!kernel) tf.SetStatus(status, TF_RESOURCE_EXHAUSTED, "out of memory");
    if (ok(status))
        tf.OpKernelConstruction_GetAttrInt32(construction, "combiner", &kernel->combiner, status);
    if (ok(status))
        tf.OpKernelConstruction_GetAttrInt32(construction, "skip_zero", &kernel->skip_zero, status);
    if (ok(status) && kernel->combiner > EV_SQRTN)
        tf.SetStatus(status, TF_INVALID_ARGUMENT, "unknown combiner");
    if (!ok(status)) tf.OpKernelConstruction_Failure(construction, status);
    tf.DeleteStatus(status);
    return kernel;
}

/* A shape function cannot read integer attributes, so the width comes from the anchor. */
static void infer_pull(tf_inference *context, tf_status *status)
{
    bool pooled = tf.ShapeInferenceContextNumInputs(context) > PULL_OFFSETS;
    const size_t unknown = (size_t)-1;
    tf_shape *rows = tf.ShapeInferenceContextVectorFromSize(context, unknown);
    tf_shape *width = tf.NewShapeHandle();
    tf.ShapeInferenceContextGetInput(context, VALUES, width, status);
    if (ok(status)) tf.ShapeInferenceContextSubshape(context, width, 1, 2, width, status);
    if (ok(status) && !pooled) tf.ShapeInferenceContextGetInput(context, IDS, rows, status);
    if (ok(status)) tf.ShapeInferenceContextConcatenateShapes(context, rows, width, rows, status);
    if (ok(status)) tf.ShapeInferenceContextSetOutput(context, 0, rows, status);
    tf.DeleteShapeHandle(rows);
    tf.DeleteShapeHandle(width);
}

static void infer_push(tf_inference *context, tf_status *status)
{
    (void)context; /* There is no output. */
    (void)status;
}

static void define(const char *name, bool push)
{
    tf_op *op = tf.NewOpDefinitionBuilder(name);
    tf.OpDefinitionBuilderAddInput(op, "order: resource");
    tf.OpDefinitionBuilderAddInput(op, "port: int64");
    tf.OpDefinitionBuilderAddInput(op, "values: T");
    tf.OpDefinitionBuilderAddInput(op, "ids: int64");
    if (push) tf.OpDefinitionBuilderAddInput(op, "rate: double");
    tf.OpDefinitionBuilderAddInput(op, "offsets: N * int64");
    if (!push) tf.OpDefinitionBuilderAddOutput(op, "rows: T");
    tf.OpDefinitionBuilderAddAttr(op, "T: {float, double}");
    tf.OpDefinitionBuilderAddAttr(op, "N: int >= 0");
    tf.OpDefinitionBuilderAddAttr(op, "combiner: int >= 0 = 0");
    tf.OpDefinitionBuilderAddAttr(op, "skip_zero: int = 0");
    tf.OpDefinitionBuilderSetIsStateful(op, true);
    tf.OpDefinitionBuilderSetShapeInferenceFunction(op, push ? infer_push : infer_pull);

    tf_status *status = tf.NewStatus();
    tf.RegisterOpDefinition(op, status);
    tf_compute *compute = push ? compute_push : compute_pull;
    if (ok(status))
        tf.RegisterKernelBuilder(
            name, tf.NewKernelBuilder(name, "CPU", create_kernel, compute, free), status);
    tf.DeleteStatus(status);
}

/* If anything fails the library defines no ops, which the Python side reports. */
__attribute__((constructor)) static void register_ops(void)
{
    if (!tf_api_load(&tf)) return;
    define("EmberVaultPull", false);
    define("EmberVaultPush", true);
}
