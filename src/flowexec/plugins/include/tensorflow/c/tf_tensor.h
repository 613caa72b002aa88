/* A TF_Tensor is a handle: a dtype, a shape, and a share in a dense, row-major buffer. Delete every
 * handle that you are given. The buffer lasts until its last handle or NumPy array has gone. */
#ifndef FLOWEXEC_TF_TENSOR_H
#define FLOWEXEC_TF_TENSOR_H

#include "tensorflow/c/tf_datatype.h"
#include "tensorflow/c/tf_status.h"

FX_BEGIN_C

typedef struct TF_Tensor TF_Tensor;

/* These attributes are ignored, since all memory is the CPU's. */
typedef struct TF_AllocatorAttributes {
  size_t struct_size;
  TF_Bool on_host;
} TF_AllocatorAttributes;

#define TF_ALLOCATOR_ATTRIBUTES_STRUCT_SIZE TF_OFFSET_OF_END(TF_AllocatorAttributes, on_host)

/* Takes ownership of `data`. `deallocator` runs once, on any thread, when nothing uses the bytes.
 * If they are too few for the shape, it runs at once and the result is NULL. As on TensorFlow,
 * bytes that are not aligned to TF_TensorDefaultAlignment are copied and deallocated at once. */
TF_Tensor* TF_NewTensor(TF_DataType dtype, const int64_t* dims, int num_dims, void* data,
                        size_t len, void (*deallocator)(void* data, size_t len, void* arg),
                        void* arg);
/* Allocates `len` uninitialised bytes, or what the shape needs if that is more. */
TF_Tensor* TF_AllocateTensor(TF_DataType dtype, const int64_t* dims, int num_dims, size_t len);
/* Deletes a handle, which may be NULL. */
void TF_DeleteTensor(TF_Tensor* tensor);

TF_DataType TF_TensorType(const TF_Tensor* tensor);
int TF_NumDims(const TF_Tensor* tensor);
int64_t TF_Dim(const TF_Tensor* tensor, int axis);
int64_t TF_TensorElementCount(const TF_Tensor* tensor);
/* Returns the size of the buffer, which may be more than the shape needs. */
size_t TF_TensorByteSize(const TF_Tensor* tensor);
/* Never write to an input through this pointer. */
void* TF_TensorData(const TF_Tensor* tensor);

/* Changes the shape of this handle alone. The buffer must be large enough for the new shape. */
void TF_SetShape(TF_Tensor* tensor, const int64_t* dims, int num_dims);
/* Points the handle `to` at the bytes of `from`, whatever it held before. Nothing is copied. */
void TF_TensorBitcastFrom(const TF_Tensor* from, TF_DataType dtype, TF_Tensor* to,
                          const int64_t* dims, int num_dims, TF_Status* status);

/* Inputs have this alignment, and so does every tensor that these functions make. */
size_t TF_TensorDefaultAlignment(void);
bool TF_TensorIsAligned(const TF_Tensor* tensor);

FX_END_C

#endif
