// The resolver of micro.h, and an ethos-u kernel that takes the real one's memory and hands its operands to the test.
#include <string.h>

#include "micro.h"

extern "C" {
int (*board_npu)(const uint64_t *addresses);  // null on a board whose TFLite Micro lacks the kernel
}

namespace tflite {
struct PythonOpsResolver {
  PythonOpsResolver();
  uint64_t room[8192];
};

namespace micro {
struct TfLiteContext;
struct TfLiteEvalTensor {
  void *data;
};
struct TfLiteNode {
  const int *inputs, *outputs, *intermediates;  // each a count, then the tensors
  int *user_data;
};
struct TFLMRegistration {
  void *(*init)(TfLiteContext *, const char *, size_t);
  void *free;
  TfLiteStatus (*prepare)(TfLiteContext *, TfLiteNode *);
  TfLiteStatus (*invoke)(TfLiteContext *, TfLiteNode *);
  void *reset;
  int32_t builtin_code;
  const char *custom_name;
};
void *MicroContextAllocatePersistentBuffer(TfLiteContext *, size_t);
TfLiteStatus MicroContextRequestScratchBufferInArena(TfLiteContext *, size_t, int *);
void *MicroContextGetScratchBuffer(TfLiteContext *, int);
TfLiteEvalTensor *MicroContextGetEvalTensor(const TfLiteContext *, int);

namespace {
constexpr int kCustom = 32;

void *Init(TfLiteContext *context, const char *, size_t) { return MicroContextAllocatePersistentBuffer(context, 12); }

TfLiteStatus Prepare(TfLiteContext *context, TfLiteNode *node) {
  size_t bytes = 8 * (node->inputs[0] + node->outputs[0]);
  if (MicroContextRequestScratchBufferInArena(context, bytes, node->user_data)) return kTfLiteError;
  return MicroContextRequestScratchBufferInArena(context, bytes, node->user_data + 1);
}

TfLiteStatus Invoke(TfLiteContext *context, TfLiteNode *node) {
  auto *addresses = static_cast<uint64_t *>(MicroContextGetScratchBuffer(context, node->user_data[0]));
  int count = 0;
  const int *lists[] = {node->inputs, node->outputs};
  for (const int *list : lists) {
    for (int i = 1; i <= list[0]; ++i) {
      addresses[count++] = reinterpret_cast<uintptr_t>(MicroContextGetEvalTensor(context, list[i])->data);
    }
  }
  memset(MicroContextGetScratchBuffer(context, node->user_data[1]), 0x5a, 8 * count);
  return board_npu(addresses) ? kTfLiteError : kTfLiteOk;
}

const TFLMRegistration kNpu = {Init, nullptr, Prepare, Invoke, nullptr, kCustom, "ethos-u"};

const MicroOpResolver &AllKernels() {
  static PythonOpsResolver all;
  return *reinterpret_cast<const MicroOpResolver *>(&all);
}
}  // namespace

TfLiteStatus ChosenKernels::Add(int code, const char *name) {
  if (!strcmp(name, kNpu.custom_name) && !board_npu) return kTfLiteOk;
  if (count_ == room_ || (code == kCustom ? FindOp(name) : FindOp(BuiltinOperator(code)))) return kTfLiteError;
  codes_[count_] = code;
  names_[count_++] = name;
  return kTfLiteOk;
}

const TFLMRegistration *ChosenKernels::FindOp(BuiltinOperator code) const {
  for (unsigned i = 0; i < count_; ++i) {
    if (codes_[i] == code) return AllKernels().FindOp(code);
  }
  return nullptr;
}

const TFLMRegistration *ChosenKernels::FindOp(const char *name) const {
  for (unsigned i = 0; i < count_; ++i) {
    if (!strcmp(names_[i], name)) return strcmp(name, kNpu.custom_name) ? AllKernels().FindOp(name) : &kNpu;
  }
  return nullptr;
}

void *ChosenKernels::GetOpDataParser(BuiltinOperator code) const { return AllKernels().GetOpDataParser(code); }
}  // namespace micro
}  // namespace tflite
