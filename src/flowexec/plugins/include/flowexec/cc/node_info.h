// This header has what constructors, kernels and shape functions can all ask about their node.
#pragma once

#include <limits>

#include "flowexec/cc/tensor_shape.h"

namespace flowexec {

// An enum that is read from a string attr specialises this, with `static bool Read(name, T*)`.
template <typename T>
struct NamedAttr : std::false_type {};

template <typename T>
constexpr const char* AttrKind() {
  using namespace tensorflow;
  if constexpr (std::is_same_v<T, bool>) return "bool";
  else if constexpr (std::is_integral_v<T>) return "int";
  else if constexpr (std::is_floating_point_v<T>) return "float";
  else if constexpr (std::is_same_v<T, DataType>) return "type";
  else if constexpr (std::is_base_of_v<string, T> || NamedAttr<T>::value) return "string";
  else if constexpr (std::is_convertible_v<T, PartialTensorShape>) return "shape";
  else static_assert(!sizeof(T), "GetAttr cannot read this type");
}

// Reads one item of an attr, and returns false if it does not fit a T.
template <typename T>
bool ReadItem(const FX_Item& item, T* value) {
  using namespace tensorflow;
  if constexpr (std::is_floating_point_v<T>) {
    *value = static_cast<float>(item.real);  // TensorFlow stores a float attr in 32 bits.
  } else if constexpr (std::is_base_of_v<string, T>) {
    value->assign(static_cast<const char*>(item.data), item.number);
  } else if constexpr (NamedAttr<T>::value) {
    return NamedAttr<T>::Read(StringPiece(static_cast<const char*>(item.data), item.number), value);
  } else if constexpr (std::is_same_v<T, PartialTensorShape>) {
    const auto* sizes = static_cast<const int64*>(item.data);
    *value = item.number < 0 ? T() : T(std::vector<int64>(sizes, sizes + item.number));
  } else if constexpr (std::is_same_v<T, TensorShape>) {
    PartialTensorShape partial;
    return ReadItem(item, &partial) && partial.AsTensorShape(value);
  } else {
    *value = static_cast<T>(item.number);
    return static_cast<int64>(*value) == item.number &&
           (item.number >= 0 || !std::is_unsigned_v<T>);
  }
  return true;
}

class NodeInfo {
 public:
  using Status = absl::Status;

  explicit NodeInfo(const FX_Node* node) : node_(node) {}

  int num_inputs() const { return node_->inputs.num_slots; }
  int num_outputs() const { return node_->outputs.num_slots; }
  tensorflow::DataType input_type(int index) const {
    return static_cast<tensorflow::DataType>(node_->inputs.slots[InputIndex(index)].dtype);
  }
  tensorflow::DataType output_type(int index) const {
    return static_cast<tensorflow::DataType>(node_->outputs.slots[OutputIndex(index)].dtype);
  }
  tensorflow::DataTypeVector input_types() const { return TypesOf(node_->inputs); }
  tensorflow::DataTypeVector output_types() const { return TypesOf(node_->outputs); }

  bool HasAttr(std::string_view name) const {
    return std::any_of(node_->attrs, node_->attrs + node_->num_attrs,
                       [name](const FX_Attr& attr) { return attr.name == name; });
  }

  template <typename T>
  Status GetAttr(std::string_view name, T* value) const {
    std::vector<T> items;
    TF_RETURN_IF_ERROR(ReadAttr(name, false, &items));
    *value = items[0];
    return {};
  }
  template <typename T>
  Status GetAttr(std::string_view name, std::vector<T>* values) const {
    return ReadAttr(name, true, values);
  }

  Status InputRange(std::string_view name, int* start, int* stop) const {
    return Range(node_->inputs, name, start, stop);
  }
  Status OutputRange(std::string_view name, int* start, int* stop) const {
    return Range(node_->outputs, name, start, stop);
  }

 protected:
  int InputIndex(int64_t index) const { return Checked(index, num_inputs(), "input"); }
  int OutputIndex(int64_t index) const { return Checked(index, num_outputs(), "output"); }

  // Sets `index` to the position of an argument that is a single tensor.
  static Status IndexOf(const FX_Side& side, std::string_view name, int* index) {
    int stop;
    TF_RETURN_IF_ERROR(Range(side, name, index, &stop));
    if (stop == *index + 1) return {};
    return tensorflow::errors::InvalidArgument("argument '", name, "' is a list, not one tensor");
  }

  const FX_Node* node_;

 private:
  static tensorflow::DataTypeVector TypesOf(const FX_Side& side) {
    tensorflow::DataTypeVector types;
    for (const FX_Slot& slot : absl::MakeSpan(side.slots, side.num_slots)) {
      types.push_back(static_cast<tensorflow::DataType>(slot.dtype));
    }
    return types;
  }

  static int Checked(int64_t index, int count, const char* what) {
    if (index < 0 || index >= count) {
      Fail(TF_OUT_OF_RANGE, "there is no ", what, " ", index, ": the node has ", count);
    }
    return static_cast<int>(index);
  }

  static Status Range(const FX_Side& side, std::string_view name, int* start, int* stop) {
    CStatus status;
    const FX_Argument* argument = FX_FindArgument(&side, std::string(name).c_str(), status);
    *start = argument ? argument->start : -1;
    *stop = argument ? argument->stop : -1;
    return status.Import();
  }

  template <typename T>
  Status ReadAttr(std::string_view name, bool is_list, std::vector<T>* values) const {
    CStatus status;
    const FX_Attr* attr =
        FX_FindAttr(node_, std::string(name).c_str(), AttrKind<T>(), is_list, status);
    if (attr == nullptr) return status.Import();
    values->clear();
    for (int index = 0; index < attr->count; ++index) {
      T value;
      if (!ReadItem(attr->items[index], &value)) {
        return tensorflow::errors::InvalidArgument("attr '", name,
                                                   "' does not fit the type it is read into");
      }
      values->push_back(std::move(value));
    }
    return {};
  }
};

}  // namespace flowexec

namespace tensorflow {

// This is not a protobuf. It gives only the node's names, and its attrs through GetNodeAttr.
class NodeDef : public flowexec::NodeInfo {
 public:
  explicit NodeDef(const NodeInfo& node) : NodeInfo(node) {}
  string name() const { return node_->name; }
  string op() const { return node_->op; }
};

template <typename T>
Status GetNodeAttr(const NodeDef& node, StringPiece name, T* value) {
  return node.GetAttr(name, value);
}
inline bool HasNodeAttr(const NodeDef& node, StringPiece name) { return node.HasAttr(name); }

}  // namespace tensorflow
