// Takes an array from one way of cutting it to another, as for an FFT.
//
// _ops/boxes.py explains the plans.

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/buffer.h"
#include "ops/operations.h"
#include "ops/round.h"

namespace jaxmpi {
namespace {

// What goes to one rank, or comes from it.
struct Box {
  int rank;
  std::vector<Counts>
      spans;              // A start and a stop after another, for each axis.
  int64_t offset, bytes;  // In the buffer.
};

// The boxes of one array.
class Boxes {
 public:
  Boxes(const Array& array, Counts plan)
      : data_(array.data),
        shape_(plan.subspan(1, plan[0])),
        cell_(array.row * array.width) {
    plan = plan.subspan(1 + shape_.size());
    while (!plan.empty()) {
      Box box{static_cast<int>(plan[0]), {}, bytes, cell_};
      plan = plan.subspan(1);
      for (size_t axis = 0; axis < shape_.size(); ++axis) {
        Counts spans = box.spans.emplace_back(plan.subspan(1, 2 * plan[0]));
        plan = plan.subspan(1 + spans.size());
        int64_t length = 0;
        for (size_t i = 0; i < spans.size(); i += 2) {
          length += spans[i + 1] - spans[i];
        }
        box.bytes *= length;
      }
      bytes += box.bytes;
      each.push_back(std::move(box));
    }
  }

  // Calls f(address, bytes) on each contiguous run of a box.
  void ForEachRun(const Box& box, auto&& f, size_t axis = 0,
                  int64_t row = 0) const {
    Counts spans = box.spans[axis];
    int64_t first = row * shape_[axis];
    for (size_t i = 0; i < spans.size(); i += 2) {
      if (axis + 1 == shape_.size()) {
        f(data_ + (first + spans[i]) * cell_,
          (spans[i + 1] - spans[i]) * cell_);
        continue;
      }
      for (int64_t index = spans[i]; index < spans[i + 1]; ++index) {
        ForEachRun(box, f, axis + 1, first + index);
      }
    }
  }

  std::vector<Box> each;
  int64_t bytes = 0;

 private:
  char* data_;
  Counts shape_;
  int64_t cell_;
};

}  // namespace

void AlltoallBoxes(const Call& c, Counts outgoing, Counts incoming) {
  Boxes out(c.in(), outgoing), in(c.out(), incoming);
  Buffer sent(out.bytes), received(in.bytes);
  Round round(c);
  char* own = nullptr;
  for (const Box& box : in.each) {
    char* place = received.data() + box.offset;
    if (box.rank != c.comm->rank) {
      round.Receive(box.rank, place, box.bytes);
    } else {
      own = place;
    }
  }
  for (const Box& box : out.each) {
    bool stays = box.rank == c.comm->rank && own;
    char *first = stays ? own : sent.data() + box.offset, *next = first;
    out.ForEachRun(box, [&](char* run, int64_t bytes) {
      next = std::copy_n(run, bytes, next);
    });
    if (!stays) round.Send(box.rank, first, box.bytes);
  }
  round.Wait();
  const char* next = received.data();
  for (const Box& box : in.each) {
    in.ForEachRun(box, [&](char* run, int64_t bytes) {
      std::memcpy(run, next, bytes);
      next += bytes;
    });
  }
}

}  // namespace jaxmpi
