/* This header declares how to define an op, and what its shape function can call. */
#ifndef FLOWEXEC_OPS_H
#define FLOWEXEC_OPS_H

#include "tensorflow/c/tf_datatype.h"
#include "tensorflow/c/tf_status.h"

FX_BEGIN_C

typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct TF_ShapeHandle TF_ShapeHandle;
typedef struct TF_DimensionHandle TF_DimensionHandle;

/* ---- Defining ---- */

TF_OpDefinitionBuilder* TF_NewOpDefinitionBuilder(const char* name);
/* Takes ownership of the builder. fx.load_op_library raises an error for a malformed spec. */
void TF_RegisterOpDefinition(TF_OpDefinitionBuilder* op, TF_Status* status);
/* Frees a builder that will not be registered. */
void TF_DeleteOpDefinitionBuilder(TF_OpDefinitionBuilder* op);

/* These take spec strings, such as "xs: N * T" and "N: int >= 1". */
void TF_OpDefinitionBuilderAddInput(TF_OpDefinitionBuilder* op, const char* spec);
void TF_OpDefinitionBuilderAddOutput(TF_OpDefinitionBuilder* op, const char* spec);
void TF_OpDefinitionBuilderAddAttr(TF_OpDefinitionBuilder* op, const char* spec);
/* Without a shape function, the outputs' shapes are unknown. */
void TF_OpDefinitionBuilderSetShapeInferenceFunction(
    TF_OpDefinitionBuilder* op, void (*infer)(TF_ShapeInferenceContext*, TF_Status*));

/* These do nothing: a C or C++ op is always assumed to have effects. */
void TF_OpDefinitionBuilderSetIsStateful(TF_OpDefinitionBuilder* op, bool value);
void TF_OpDefinitionBuilderSetIsCommutative(TF_OpDefinitionBuilder* op, bool value);
void TF_OpDefinitionBuilderSetIsAggregate(TF_OpDefinitionBuilder* op, bool value);
void TF_OpDefinitionBuilderSetAllowsUninitializedInput(TF_OpDefinitionBuilder* op, bool value);
void TF_OpDefinitionBuilderDeprecated(TF_OpDefinitionBuilder* op, int version, const char* why);

/* ---- Shapes ----
 *
 * A handle holds a value, so a result may be one of the arguments. Delete every handle that you
 * make or are given. A named dimension reads as unknown, and keeps its name wherever it goes. */

TF_ShapeHandle* TF_NewShapeHandle(void);
TF_ShapeHandle* TF_ShapeInferenceContextScalar(TF_ShapeInferenceContext* c);
TF_ShapeHandle* TF_ShapeInferenceContextVectorFromSize(TF_ShapeInferenceContext* c, size_t size);
void TF_DeleteShapeHandle(TF_ShapeHandle* shape);

TF_DimensionHandle* TF_NewDimensionHandle(void);
int TF_DimensionHandleValueKnown(TF_DimensionHandle* dim);
/* Returns -1 if the value is unknown. */
int64_t TF_DimensionHandleValue(TF_DimensionHandle* dim);
void TF_DeleteDimensionHandle(TF_DimensionHandle* dim);

int64_t TF_ShapeInferenceContextNumInputs(TF_ShapeInferenceContext* c);
void TF_ShapeInferenceContextGetInput(TF_ShapeInferenceContext* c, int index,
                                      TF_ShapeHandle* result, TF_Status* status);
void TF_ShapeInferenceContextSetOutput(TF_ShapeInferenceContext* c, int index,
                                       TF_ShapeHandle* shape, TF_Status* status);
/* Makes every output's shape unknown. It can serve as a whole shape function. */
void TF_ShapeInferenceContextSetUnknownShape(TF_ShapeInferenceContext* c, TF_Status* status);
void TF_ShapeInferenceContext_GetAttrType(TF_ShapeInferenceContext* c, const char* attr,
                                          TF_DataType* value, TF_Status* status);

int TF_ShapeInferenceContextRankKnown(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape);
/* Returns -1 if the value is unknown. */
int64_t TF_ShapeInferenceContextRank(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape);

/* These refuse a shape that is known to have another rank. */
void TF_ShapeInferenceContextWithRank(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape,
                                      int64_t rank, TF_ShapeHandle* result, TF_Status* status);
void TF_ShapeInferenceContextWithRankAtLeast(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape,
                                             int64_t rank, TF_ShapeHandle* result,
                                             TF_Status* status);
void TF_ShapeInferenceContextWithRankAtMost(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape,
                                            int64_t rank, TF_ShapeHandle* result,
                                            TF_Status* status);

/* Negative axes count from the end. An axis that the shape lacks gives an unknown dimension. */
void TF_ShapeInferenceContextDim(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape, int64_t axis,
                                 TF_DimensionHandle* result);
void TF_ShapeInferenceContextSubshape(TF_ShapeInferenceContext* c, TF_ShapeHandle* shape,
                                      int64_t start, int64_t end, TF_ShapeHandle* result,
                                      TF_Status* status);
void TF_ShapeInferenceContextConcatenateShapes(TF_ShapeInferenceContext* c, TF_ShapeHandle* first,
                                               TF_ShapeHandle* second, TF_ShapeHandle* result,
                                               TF_Status* status);

FX_END_C

#endif
