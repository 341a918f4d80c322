#include "entry/handlers.h"

#include <cstring>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "checks/agreement.h"
#include "checks/descriptions.h"
#include "checks/ledger.h"
#include "checks/running.h"
#include "core/zero_marks.h"
#include "entry/operands.h"
#include "ops/operations.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxmpi::Channel);
XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jaxmpi::Reducer);

template <>
struct xla::ffi::AttrDecoding<jaxmpi::Counts> {
  using Type = jaxmpi::Counts;

  static std::optional<Type> Decode(XLA_FFI_AttrType type, void* attribute,
                                    DiagnosticEngine& diagnostic) {
    auto counts =
        AttrDecoding<Span<const int64_t>>::Decode(type, attribute, diagnostic);
    if (!counts) return std::nullopt;
    return Type(counts->begin(), counts->size());
  }
};

namespace jaxmpi {
namespace {

namespace ffi = xla::ffi;

// A program is compiled for a size, and may be for a rank.
void RequireOwnPlace(const Call& call, const Form& form) {
  if (form.size != call.comm->size) {
    call.Fail("it was compiled for %d ranks, but its communicator has %d",
              static_cast<int>(form.size), call.comm->size);
  }
  if (form.rank >= 0 && form.rank != call.comm->rank) {
    call.Fail("it was compiled for rank %d. Compile it on each rank",
              static_cast<int>(form.rank));
  }
}

// Every call passes through here. Its attributes are in the order of `Bind`.
template <typename... Parameters>
struct Adapter {
  const char* handler;
  void (*operation)(const Call&, Parameters...);

  ffi::Error operator()(ffi::Token, ffi::Token, ffi::RemainingArgs operands,
                        ffi::Result<ffi::Token>, ffi::RemainingRets results,
                        Text name, Text source, Text signature, Counts fields,
                        Parameters... parameters) const {
    constexpr size_t kFields = sizeof(Form) / sizeof(int64_t);
    if (fields.size() < kFields) RefuseFrame("Its form is too short.");
    Form form;
    std::memcpy(&form, fields.data(), sizeof(form));
    Call call{.label = {.name = name, .source = source},
              .signature = {static_cast<uint64_t>(form.digest), signature},
              .role = static_cast<Role>(form.role),
              .kind = !form.collective ? Call::kMessage
                      : form.rank < 0  ? Call::kSymmetric
                                       : Call::kCollective,
              .comm = FindCommunicator(form.comm).get(),
              .leaves = fields.subspan(kFields)};
    if (!call.comm) call.FailAsFreed();
    RequireOwnPlace(call, form);
    SetOperands(call, form, operands, results);
    Remember(call.signature);
    if (form.collective) call.number = Enter(call);
    if (call.number_result) *call.number_result = call.number;
    Watched watched(call);
    if (checking && form.collective) CompareSignatures(call);
    if (!call.leaves.empty() && !form.sends_flags) {
      MarkedOperand marked(call);
      operation(call, parameters...);
      Unmark(call);
    } else {
      operation(call, parameters...);
    }
    NoteCall(handler, call);
    return ffi::Error::Success();
  }
};

// Adds an attribute for each of `Parameters`, and ends the binding.
template <typename... Parameters>
struct Binder {
  static const ffi::Ffi* Finish(auto&& binding, auto adapter,
                                const std::string*) {
    return binding.To(adapter).release();
  }
};

template <typename First, typename... Rest>
struct Binder<First, Rest...> {
  static const ffi::Ffi* Finish(auto&& binding, auto adapter,
                                const std::string* names) {
    return Binder<Rest...>::Finish(
        std::forward<decltype(binding)>(binding).template Attr<First>(*names),
        adapter, names + 1);
  }
};

template <typename... Parameters>
const ffi::Ffi* Bind(const char* handler,
                     void (*operation)(const Call&, Parameters...),
                     const std::vector<std::string>& names) {
  return Binder<Parameters...>::Finish(
      ffi::Ffi::Bind()
          .Arg<ffi::Token>()  // The ordered effect's.
          .Arg<ffi::Token>()  // The user's.
          .RemainingArgs()
          .Ret<ffi::Token>()
          .RemainingRets()
          .Attr<Text>("name")
          .Attr<Text>("source")
          .Attr<Text>("signature")
          .Attr<Counts>("form"),
      Adapter<Parameters...>{handler, operation}, names.data());
}

// From "Reducer reducer, int64_t root", gives "reducer" and "root".
std::vector<std::string> NamesIn(const char* declaration) {
  std::vector<std::string> names;
  std::istringstream parameters(declaration);
  for (std::string parameter; std::getline(parameters, parameter, ',');) {
    names.push_back(parameter.substr(parameter.rfind(' ') + 1));
  }
  return names;
}

XLA_FFI_Error* Invoke(const ffi::Ffi* handler, XLA_FFI_CallFrame* frame) {
  if (XLA_FFI_Error* error = handler->Call(frame)) {
    RefuseFrame(ffi::internal::GetErrorMessage(frame->api, error));
  }
  return nullptr;
}

struct Entry {
  const char* name;
  const char* parameters;
  XLA_FFI_Handler* handler;
};

#define X(name, ...)                                                          \
  {#name, #__VA_ARGS__, [](XLA_FFI_CallFrame* frame) {                        \
     static const ffi::Ffi* bound = Bind(#name, name, NamesIn(#__VA_ARGS__)); \
     return Invoke(bound, frame);                                             \
   }},
constexpr Entry kEntries[] = {JAXMPI_OPERATIONS(X)};
#undef X

}  // namespace

XLA_FFI_Handler* FindHandler(std::string_view name) {
  for (const Entry& entry : kEntries) {
    if (entry.name == name) return entry.handler;
  }
  RefuseFrame("there is no such handler");
}

void RefuseFrame(const char* cause) {
  Call().Fail(
      "a call does not fit its handler. Was it compiled with another "
      "version of jaxmpi? %s",
      cause);
}

// Gives each handler's name, its parameters' with spaces between, and itself.
JAXMPI_EXPORT void jaxmpi_each_handler(void (*visit)(const char*, const char*,
                                                     XLA_FFI_Handler*)) {
  for (const Entry& entry : kEntries) {
    std::string names;
    for (const std::string& name : NamesIn(entry.parameters)) {
      (names += name) += ' ';
    }
    visit(entry.name, names.c_str(), entry.handler);
  }
}

}  // namespace jaxmpi
