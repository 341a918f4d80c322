// The texts behind digests.
//
// Ranks compare digests only. The one that finds a difference then asks the
// other for its text. A fixed number of texts is kept.

#ifndef JAXMPI_CHECKS_DESCRIPTIONS_H_
#define JAXMPI_CHECKS_DESCRIPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>

#include "core/call.h"

namespace jaxmpi {

inline constexpr char kSameOnAll[] =
    "All ranks must apply the same transformations";

// Takes no lock if the text is known already.
void Remember(const Signature& signature);

// The text that a rank of COMM_WORLD has for `digest`. Only for a job that is
// about to end, as it waits for the answer.
std::optional<std::string> Recall(int rank, uint64_t digest);

// The same, or words that say it is lost.
std::string RecallText(int rank, uint64_t digest);

// Tells other ranks what they have asked.
void AnswerQuestions();

}  // namespace jaxmpi

#endif  // JAXMPI_CHECKS_DESCRIPTIONS_H_
