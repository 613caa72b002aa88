// This header defines Abseil's and TensorFlow's hash tables in terms of the standard ones.
#pragma once

#include <unordered_map>
#include <unordered_set>

namespace flowexec {

template <typename Table>
struct WithContains : Table {
  using Table::Table;
  template <typename Key>
  bool contains(const Key& key) const {
    return this->count(typename Table::key_type(key)) > 0;
  }
};

}  // namespace flowexec

namespace absl {
template <typename Key, typename Value, typename Hash = std::hash<Key>>
using flat_hash_map = flowexec::WithContains<std::unordered_map<Key, Value, Hash>>;
template <typename Key, typename Hash = std::hash<Key>>
using flat_hash_set = flowexec::WithContains<std::unordered_set<Key, Hash>>;
}  // namespace absl

namespace tensorflow::gtl {
template <typename Key, typename Value, typename Hash = std::hash<Key>>
using FlatMap = absl::flat_hash_map<Key, Value, Hash>;
template <typename Key, typename Hash = std::hash<Key>>
using FlatSet = absl::flat_hash_set<Key, Hash>;
}  // namespace tensorflow::gtl
