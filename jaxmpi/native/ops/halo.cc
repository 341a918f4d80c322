// Fills the ghost cells of arrays in place, or adds them to their owners.
//
// It takes one axis after another. A later axis carries the ghosts that an
// earlier one has filled, which brings the corners from diagonal ranks.
// _domains/halo.py works out which cells those are, and explains the plan.

#include <algorithm>
#include <array>
#include <functional>
#include <type_traits>
#include <vector>

#include "core/buffer.h"
#include "core/zero_marks.h"
#include "ops/operations.h"
#include "ops/round.h"

namespace jaxmpi {
namespace {

template <typename T>
using Sides = std::array<T, 2>;  // The lower, and the upper.

// Four boxes of one shape in a leaf: the ghosts and the edges along an axis.
template <typename T>
class Faces {
 public:
  // Takes its numbers off the front of `plan`.
  Faces(const Array& array, Counts& plan)
      : scale_(array.width / sizeof(T)),
        leaf_(plan[0]),
        batch_(array.count / leaf_),
        run_(plan[4] * scale_),
        loops_(plan.subspan(6, 2 * plan[5])) {
    T* first = reinterpret_cast<T*>(array.data) + plan[1] * scale_;
    int64_t width = plan[2] * scale_, block = plan[3] * scale_;
    ghosts = {first, first + block + width};
    edges = {first + width, first + block};
    plan = plan.subspan(6 + loops_.size());
  }

  int64_t size() const {
    int64_t size = batch_ * run_;
    for (size_t i = 0; i < loops_.size(); i += 2) size *= loops_[i];
    return size;
  }

  bool contiguous() const { return size() == run_; }

  // Calls f(offset, length) on each contiguous run of a box.
  void ForEachRun(auto f) const {
    for (int64_t i = 0; i < batch_; ++i) Walk(i * leaf_ * scale_, loops_, f);
  }

  Sides<T*> ghosts, edges;

 private:
  void Walk(int64_t at, Counts loops, auto& f) const {
    int64_t count = loops[0], stride = loops[1] * scale_;
    if (loops.size() > 2) {
      for (int64_t i = 0; i < count; ++i) {
        Walk(at + i * stride, loops.subspan(2), f);
      }
    } else if (run_ == 1) {  // A column, for which a call of memcpy is slow.
      for (int64_t i = 0; i < count; ++i) {
        f(at + i * stride, std::integral_constant<int64_t, 1>());
      }
    } else {
      for (int64_t i = 0; i < count; ++i) f(at + i * stride, run_);
    }
  }

  int64_t scale_;  // A complex number is two of T.
  int64_t leaf_, batch_, run_;
  Counts loops_;  // A count and a stride for each, the outermost first.
};

template <typename T, bool kBackward>
struct Exchange {
  static Sides<T*> Sources(const Faces<T>& f) {
    return kBackward ? f.ghosts : f.edges;
  }
  static Sides<T*> Targets(const Faces<T>& f) {
    return kBackward ? f.edges : f.ghosts;
  }

  static void Deliver(const T* from, int64_t length, T* to) {
    if constexpr (kBackward) {
      std::transform(from, from + length, to, to, std::plus<T>());
    } else {
      std::copy_n(from, length, to);
    }
  }

  static void Clear(T* source, int64_t length) {
    if constexpr (kBackward) std::fill_n(source, length, T{});
  }

  // Both sides go in one pass, as the two ends of rows share cache lines.
  static void Wrap(const Faces<T>& leaf) {
    leaf.ForEachRun(
        [from = Sources(leaf), to = Targets(leaf)](auto at, auto n) {
          for (int side : {0, 1}) {
            Deliver(from[side] + at, n, to[1 - side] + at);
            Clear(from[side] + at, n);
          }
        });
  }

  static void Swap(const Call& c, Sides<int64_t> peers, Sides<T*> out,
                   Sides<T*> in, int64_t bytes) {
    Round round(c);
    for (int side : {0, 1}) {
      if (peers[side] >= 0) round.Receive(peers[side], in[side], bytes, !side);
    }
    for (int side : {0, 1}) {
      if (peers[side] >= 0) round.Send(peers[side], out[side], bytes, side);
    }
    round.Wait();
  }

  // A message has the faces of all leaves, and then any flags.
  static void SwapPacked(const Call& c, Sides<int64_t> peers,
                         const std::vector<Faces<T>>& leaves) {
    int64_t size = 0, flags = c.leaves.size();
    for (const Faces<T>& leaf : leaves) size += leaf.size();
    Buffer buffer(4 * (size + flags) * sizeof(T));
    auto part = [&](int i) {
      return reinterpret_cast<T*>(buffer.data()) + i * (size + flags);
    };
    Sides<T*> out{part(0), part(1)}, in{part(2), part(3)};
    int64_t done = 0;
    for (const Faces<T>& leaf : leaves) {
      leaf.ForEachRun([&, from = Sources(leaf)](auto at, auto n) {
        for (int side : {0, 1}) {
          if (peers[side] < 0) continue;
          std::copy_n(from[side] + at, int64_t{n}, out[side] + done);
          Clear(from[side] + at, n);
        }
        done += n;
      });
    }
    for (int side : {0, 1}) PutFlags(c, c.heard, out[side] + size);
    Swap(c, peers, out, in, size * sizeof(T) + flags);
    for (int side : {0, 1}) {
      if (peers[side] >= 0) HearFlags(c, in[side] + size);
    }
    done = 0;
    for (const Faces<T>& leaf : leaves) {
      leaf.ForEachRun([&, to = Targets(leaf)](auto at, auto n) {
        for (int side : {0, 1}) {
          if (peers[side] >= 0) Deliver(in[side] + done, n, to[side] + at);
        }
        done += n;
      });
    }
  }

  static void Run(const Call& c, Counts plan) {
    thread_local std::vector<Faces<T>> leaves;
    while (!plan.empty()) {
      Sides<int64_t> peers{plan[0], plan[1]};
      plan = plan.subspan(2);
      leaves.clear();
      for (const Array& array : c.outputs) leaves.emplace_back(array, plan);
      const Faces<T>& first = leaves.front();
      if (peers[0] == c.comm->rank) {
        std::ranges::for_each(leaves, Wrap);
      } else if (!kBackward && c.leaves.empty() && leaves.size() == 1 &&
                 first.contiguous()) {
        Swap(c, peers, first.edges, first.ghosts, first.size() * sizeof(T));
      } else {
        SwapPacked(c, peers, leaves);
      }
    }
  }
};

}  // namespace

void Halo(const Call& c, Counts plan, bool backward) {
  for (size_t i = 0; i < c.inputs.size(); ++i) {
    FillResult(c.inputs[i], c.outputs[i]);
  }
  PutFlags(c, c.live, c.heard);
  uintptr_t type = c.in().type.bits;
  if (backward) {  // Python widens the other floats.
    bool single = type == mpi.FLOAT.bits || type == mpi.C_FLOAT_COMPLEX.bits;
    return single ? Exchange<float, true>::Run(c, plan)
                  : Exchange<double, true>::Run(c, plan);
  }
  switch (c.in().width) {
    case 1: return Exchange<uint8_t, false>::Run(c, plan);
    case 2: return Exchange<uint16_t, false>::Run(c, plan);
    case 4: return Exchange<uint32_t, false>::Run(c, plan);
    default: return Exchange<uint64_t, false>::Run(c, plan);
  }
}

}  // namespace jaxmpi
