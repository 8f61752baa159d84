#pragma once

#include <cstddef>
#include <cstdint>

#include <hvcore/engine/collectives/records.hpp>
#include <hvcore/negotiation/mismatch.hpp>
#include <hvcore/support/lean_vector.hpp>
#include <hvcore/support/owned.hpp>

namespace hvcore::detail {

/// Settles the matches of a round that are in doubt. The ranks compare notes, and each such call
/// turns out to be one of three things:
/// - a mismatch, which gets its explanation as an error;
/// - the same call everywhere, in different places of fusion buffers, which runs by copying;
/// - a call that joined ranks did not make, for which they get a stand-in.
class arbiter {
 public:
  explicit arbiter(transfer_context& context) : context_(context) {}

  /// Collective. `ready[i]` is the operation of `matches[i]`; where it is null, it is filled in or
  /// stays null because the call will not run. `join` is this rank's, if it is joined.
  [[gnu::cold, gnu::noinline]] void settle(const lean_vector<match>& matches,
                                           const lean_vector<operation*>& ready,
                                           const operation* join) {
    stand_ins_used_ = 0;
    join_ = join;
    gather_digests(matches, ready);

    // Those who disagree testify. Of those who agree, the first outlines the call for the absent.
    text own;
    bool anyone_speaks = false;
    for (std::size_t i = 0; i < doubtful_.size(); ++i) {
      const bool agreed = tally(i);
      const operation* op = ready[doubtful_[i]];
      anyone_speaks = anyone_speaks || !agreed || ranks_.size() < context_.ranks;
      if (!agreed && op != nullptr) {
        write_text(own, testimony_of(op->call));
      } else if (agreed && ranks_.size() < context_.ranks && ranks_.front() == context_.rank) {
        write_outline(own, op->call);
      }
    }
    if (anyone_speaks) {
      hear(gathered_records(context_, own), ready);
    }
  }

 private:
  [[gnu::cold]] void gather_digests(const lean_vector<match>& matches,
                                    const lean_vector<operation*>& ready) {
    doubtful_.clear();
    for (std::size_t index = 0; index < matches.size(); ++index) {
      if (matches[index].in_doubt) {
        doubtful_.push_back(index);
      }
    }
    digests_.assign(doubtful_.size() * context_.ranks, 0);
    std::uint64_t* const own = &digests_[context_.self * doubtful_.size()];
    for (std::size_t i = 0; i < doubtful_.size(); ++i) {
      if (operation* const op = ready[doubtful_[i]]) {
        own[i] = op->call_digest;
        for (operand& tensor : op->operands) {
          tensor.peer_offsets = nullptr;
        }
      }
    }
    context_.allgather_evenly(bytes_of(own, doubtful_.size()),
                              reinterpret_cast<std::byte*>(digests_.data()));
  }

  /// Lists in `ranks_` those that made a doubtful call, and returns whether they agree.
  [[gnu::cold]] bool tally(std::size_t doubt) {
    ranks_.clear();
    std::uint64_t first = 0;
    bool agreed = true;
    for (std::size_t rank = 0; rank < context_.ranks; ++rank) {
      if (const std::uint64_t digest = digests_[rank * doubtful_.size() + doubt]; digest != 0) {
        first = first == 0 ? digest : first;
        agreed = agreed && digest == first;
        ranks_.push_back(static_cast<int>(rank));
      }
    }
    return agreed;
  }

  [[gnu::cold]] void hear(const gathered_records& records, const lean_vector<operation*>& ready) {
    lean_vector<record_reader> readers;
    readers.reserve(context_.ranks);
    for (int rank = 0; rank < records.size(); ++rank) {
      readers.push_back(record_reader(records[rank]));
    }
    for (std::size_t i = 0; i < doubtful_.size(); ++i) {
      operation*& op = ready[doubtful_[i]];
      if (!tally(i)) {
        explain(op, readers);
      } else if (ranks_.size() < context_.ranks) {
        operation& outlined = next_stand_in();
        read_outline(readers[static_cast<std::size_t>(ranks_.front())], outlined.call);
        op = op != nullptr ? op : &equip(outlined);
        op->contributors.clear();
        op->contributors.append(ranks_.data(), ranks_.size());
        check_can_run_without_the_absent(*op);
      }
    }
  }

  [[gnu::cold]] void explain(operation* op, const lean_vector<record_reader>& readers) {
    lean_vector<std::string_view> testimonies;
    testimonies.reserve(ranks_.size());
    for (const int rank : ranks_) {
      testimonies.push_back(readers[static_cast<std::size_t>(rank)].read_text());
    }
    if (op != nullptr) {
      op->fail(failure::category::mismatch,
               {explain_mismatch(label_of(op->call), ranks_, testimonies)});
    }
  }

  [[gnu::cold]] void check_can_run_without_the_absent(operation& op) const {
    const call_header& header = op.call.header;
    const collective_traits& traits = traits_of(header.kind);
    int needed = traits.has_root ? header.root : ranks_.front();
    while (traits.needs_everyone && op.contributes(needed)) {
      needed = (needed + 1) % static_cast<int>(context_.ranks);
    }
    if (!op.contributes(needed)) {
      op.fail(failure::category::mismatch,
              {traits.name, " of ", label_of(op.call), " needs rank ", needed,
               traits.has_root ? ", its root," : ",", " which has joined"});
    }
  }

  operation& next_stand_in() {
    if (stand_ins_used_ == stand_ins_.size()) {
      stand_ins_.push_back(owned(new operation));
    }
    return *stand_ins_[stand_ins_used_];
  }

  /// Makes an operation with no memory, and no rows where they may differ.
  [[gnu::cold]] operation& equip(operation& op) {
    ++stand_ins_used_;
    op.is_stand_in = true;
    op.error = {};
    op.run = join_->runner_for(op.call.header.kind);
    op.operands.clear();
    for (tensor_signature& tensor : op.call.tensors) {
      if (traits_of(op.call.header.kind).ragged) {
        tensor.extents[0] = 0;
      }
      op.operands.push_back({.owner = &op,
                             .signature = &tensor,
                             .count = element_count(tensor.extents, tensor.element.size)});
    }
    return op;
  }

  transfer_context& context_;
  const operation* join_ = nullptr;
  lean_vector<std::size_t> doubtful_;   // Indices of matches.
  lean_vector<std::uint64_t> digests_;  // By rank, then doubtful call; 0 where it made none.
  lean_vector<int> ranks_;
  lean_vector<owned<operation>> stand_ins_;
  std::size_t stand_ins_used_ = 0;
};

}  // namespace hvcore::detail
