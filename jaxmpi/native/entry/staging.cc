// The way in for a host callback, which has copies of a device's arrays.
//
// Python describes a call piece by piece. That makes the frame that XLA would
// have made, for the same handler.

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/call.h"
#include "entry/dtypes.h"
#include "entry/handlers.h"

namespace jaxmpi {
namespace {

class Buffers {
 public:
  explicit Buffers(int tokens) {
    while (tokens--) Add(XLA_FFI_DataType_TOKEN, 0, nullptr, nullptr);
  }

  void Add(XLA_FFI_DataType dtype, int rank, const int64_t* shape, void* data) {
    int64_t* dims = shapes_.emplace_back(shape, shape + rank).data();
    buffers_.push_back(
        {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, data, rank, dims});
    pointers.push_back(&buffers_.back());
  }

  std::vector<void*> pointers;

 private:
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<XLA_FFI_Buffer> buffers_;
};

// Holds its bytes, and describes them in each of XLA's ways.
struct Attribute {
  XLA_FFI_AttrType type;
  XLA_FFI_DataType dtype;
  size_t count;
  std::vector<char> bytes;
  XLA_FFI_ByteSpan name{}, text{};
  XLA_FFI_Scalar scalar{};
  XLA_FFI_Array array{};

  void* Describe() {
    if (type == XLA_FFI_AttrType_STRING) return &(text = {bytes.data(), count});
    if (type == XLA_FFI_AttrType_SCALAR) {
      return &(scalar = {dtype, bytes.data()});
    }
    return &(array = {dtype, count, bytes.data()});
  }
};

// All that a handler asks of XLA is to make an error.
const XLA_FFI_Api* Api() {
  static const XLA_FFI_Api api = [] {
    XLA_FFI_Api made{};
    made.XLA_FFI_Error_Create = [](auto* error) -> XLA_FFI_Error* {
      RefuseFrame(error->message);
    };
    return made;
  }();
  return &api;
}

}  // namespace

struct Frame {
  Buffers operands{kOperandTokens}, results{kResultTokens};
  std::map<std::string, Attribute> attributes;  // XLA sorts them by name too.
};

JAXMPI_EXPORT Frame* jaxmpi_new_frame() { return new Frame; }

JAXMPI_EXPORT void jaxmpi_add_operand(Frame* frame, const char* dtype,
                                      int width, int rank, const int64_t* shape,
                                      void* data) {
  frame->operands.Add(XlaType(dtype, width), rank, shape, data);
}

JAXMPI_EXPORT void jaxmpi_add_result(Frame* frame, const char* dtype, int width,
                                     int rank, const int64_t* shape,
                                     void* data) {
  frame->results.Add(XlaType(dtype, width), rank, shape, data);
}

JAXMPI_EXPORT void jaxmpi_add_text(Frame* frame, const char* name,
                                   const char* text) {
  std::string_view view = text;
  frame->attributes[name] = {.type = XLA_FFI_AttrType_STRING,
                             .dtype = XLA_FFI_DataType_U8,
                             .count = view.size(),
                             .bytes = {view.begin(), view.end()}};
}

// A scalar, or an array with one axis.
JAXMPI_EXPORT void jaxmpi_add_numbers(Frame* frame, const char* name,
                                      const char* dtype, int width, int rank,
                                      const int64_t* shape, const char* data) {
  size_t count = rank ? shape[0] : 1;
  frame->attributes[name] = {
      .type = rank ? XLA_FFI_AttrType_ARRAY : XLA_FFI_AttrType_SCALAR,
      .dtype = XlaType(dtype, width),
      .count = count,
      .bytes = {data, data + count * width}};
}

// Also deletes the frame.
JAXMPI_EXPORT void jaxmpi_run_frame(Frame* frame, const char* handler) {
  std::unique_ptr<Frame> owner(frame);
  std::vector<XLA_FFI_AttrType> types;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> values;
  for (auto& [name, attribute] : frame->attributes) {
    types.push_back(attribute.type);
    names.push_back(&(attribute.name = {name.data(), name.size()}));
    values.push_back(attribute.Describe());
  }
  std::vector<void*>& operands = frame->operands.pointers;
  std::vector<void*>& results = frame->results.pointers;
  std::vector operand_types(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector result_types(results.size(), XLA_FFI_RetType_BUFFER);

  XLA_FFI_CallFrame call{};
  call.struct_size = XLA_FFI_CallFrame_STRUCT_SIZE;
  call.api = Api();
  call.stage = XLA_FFI_ExecutionStage_EXECUTE;
  call.args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, std::ssize(operands),
               operand_types.data(), operands.data()};
  call.rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, std::ssize(results),
               result_types.data(), results.data()};
  call.attrs = {XLA_FFI_Attrs_STRUCT_SIZE,
                nullptr,
                std::ssize(values),
                types.data(),
                names.data(),
                values.data()};
  FindHandler(handler)(&call);
}

}  // namespace jaxmpi
