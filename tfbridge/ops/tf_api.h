/* The part of TensorFlow's stable C API that the ops use, found at load time.
 * Nothing of TensorFlow is needed to build, so one binary serves every release. */
#ifndef EV_TF_API_H
#define EV_TF_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct tf_status tf_status;
typedef struct tf_tensor tf_tensor;
typedef struct tf_op tf_op;
typedef struct tf_kernel tf_kernel;
typedef struct tf_construction tf_construction;
typedef struct tf_context tf_context;
typedef struct tf_inference tf_inference;
typedef struct tf_shape tf_shape;

enum { TF_FLOAT = 1, TF_DOUBLE = 2 };
enum {
    TF_OK = 0,
    TF_UNKNOWN = 2,
    TF_INVALID_ARGUMENT = 3,
    TF_RESOURCE_EXHAUSTED = 8,
    TF_FAILED_PRECONDITION = 9,
    TF_DATA_LOSS = 15
};

typedef void tf_infer(tf_inference *, tf_status *);
typedef void *tf_create(tf_construction *);
typedef void tf_compute(void *, tf_context *);
typedef void tf_destroy(void *);

/* X(result, name without its "TF_", parameters) */
#define TF_FUNCTIONS(X)                                                                            \
    X(tf_status *, NewStatus, (void))                                                              \
    X(void, DeleteStatus, (tf_status *))                                                           \
    X(void, SetStatus, (tf_status *, int, const char *))                                           \
    X(int, GetCode, (const tf_status *))                                                           \
    X(void, DeleteTensor, (tf_tensor *))                                                           \
    X(int, TensorType, (const tf_tensor *))                                                        \
    X(int, NumDims, (const tf_tensor *))                                                           \
    X(int64_t, Dim, (const tf_tensor *, int))                                                      \
    X(size_t, TensorByteSize, (const tf_tensor *))                                                 \
    X(void *, TensorData, (const tf_tensor *))                                                     \
    X(tf_op *, NewOpDefinitionBuilder, (const char *))                                             \
    X(void, OpDefinitionBuilderAddAttr, (tf_op *, const char *))                                   \
    X(void, OpDefinitionBuilderAddInput, (tf_op *, const char *))                                  \
    X(void, OpDefinitionBuilderAddOutput, (tf_op *, const char *))                                 \
    X(void, OpDefinitionBuilderSetIsStateful, (tf_op *, bool))                                     \
    X(void, OpDefinitionBuilderSetShapeInferenceFunction, (tf_op *, tf_infer *))                   \
    X(void, RegisterOpDefinition, (tf_op *, tf_status *))                                          \
    X(tf_shape *, NewShapeHandle, (void))                                                          \
    X(void, DeleteShapeHandle, (tf_shape *))                                                       \
    X(int64_t, ShapeInferenceContextNumInputs, (tf_inference *))                                   \
    X(void, ShapeInferenceContextGetInput, (tf_inference *, int, tf_shape *, tf_status *))         \
    X(void, ShapeInferenceContextSetOutput, (tf_inference *, int, tf_shape *, tf_status *))        \
    X(tf_shape *, ShapeInferenceContextVectorFromSize, (tf_inference *, size_t))                   \
    X(void, ShapeInferenceContextSubshape,                                                         \
      (tf_inference *, tf_shape *, int64_t, int64_t, tf_shape *, tf_status *))                     \
    X(void, ShapeInferenceContextConcatenateShapes,                                                \
      (tf_inference *, tf_shape *, tf_shape *, tf_shape *, tf_status *))                           \
    X(tf_kernel *, NewKernelBuilder,                                                               \
      (const char *, const char *, tf_create *, tf_compute *, tf_destroy *))                       \
    X(void, RegisterKernelBuilder, (const char *, tf_kernel *, tf_status *))                       \
    X(void, OpKernelConstruction_GetAttrInt32,                                                     \
      (tf_construction *, const char *, int32_t *, tf_status *))                                   \
    X(void, OpKernelConstruction_Failure, (tf_construction *, tf_status *))                        \
    X(int, NumInputs, (tf_context *))                                                              \
    X(void, GetInput, (tf_context *, int, tf_tensor **, tf_status *))                              \
    X(tf_tensor *, AllocateOutput,                                                                 \
      (tf_context *, int, int, const int64_t *, int, size_t, tf_status *))                         \
    X(void, OpKernelContext_Failure, (tf_context *, tf_status *))

#define TF_MEMBER(result, name, parameters) result(*name) parameters;
typedef struct {
    TF_FUNCTIONS(TF_MEMBER)
} tf_api;

/* Fill `api` from the TensorFlow that this process has loaded. False if it has none. */
__attribute__((visibility("hidden"))) bool tf_api_load(tf_api *api);

#endif
