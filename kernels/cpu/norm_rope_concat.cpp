// Norms, joins, rotates and transposes Q, K and V, reading and writing each value once.
#include "tiling/norm_rope_concat.h"

#include "common/norms.h"
#include "common/rotary.h"

namespace atb {
namespace {

struct NormRopeConcat : NormRopeConcatArguments {
  static constexpr int kValue = 2, kEncoder = 3;

  struct Buffers {
    float *token, *weight, *bias, *sin, *cos;
  };

  // The tokens of one stream and one batch entry that a block takes.
  struct Run {
    int64_t output;
    bool encoder;
    int64_t batch, first, end, first_position;
  };

  void run(Block block) const {
    const Buffers buffers{block.take(token_size), block.take(token_size), block.take(token_size),
                          block.take(token_size), block.take(token_size)};
    const auto mine = block.items(tiling);
    int64_t first = mine.front(), end = mine.back() + 1;  // counted from the stream at hand
    for (int64_t output = 0; output < outputs.size; ++output) {
      for (int64_t batch = 0; batch < outputs[output].size(0) && end > 0; ++batch) {
        int64_t position = 0;
        for (const bool encoder : {encoder_first, !encoder_first}) {
          const int64_t length = streams[output + kEncoder * encoder].size(1);
          const Run run{output, encoder, batch, std::max<int64_t>(first, 0), std::min(end, length), position};
          if (run.first < run.end) output == kValue ? move(run) : prepare(run, buffers);
          first -= length, end -= length, position += length;
        }
      }
    }
  }

  void move(const Run& run) const {
    const Tensor in = streams[kValue + kEncoder * run.encoder], out = outputs[kValue];
    for (int64_t t = run.first; t < run.end; ++t) {
      for (int64_t h = 0; h < in.size(2); ++h) {
        convert(out.row(run.batch, h, run.first_position + t), in.row(run.batch, t, h), in.size(3), nullptr);
      }
    }
  }

  void prepare(const Run& run, const Buffers& buffers) const {
    const Tensor in = streams[run.output + kEncoder * run.encoder], out = outputs[run.output];
    const int64_t heads = in.size(2), width = in.size(3), which = run.output + 2 * run.encoder;
    const HeadNorm& how = run.encoder ? encoder_norm : norm;
    const int64_t span = how.across_heads ? heads * width : width, spans = how.across_heads ? 1 : heads;
    const float* const weight = widen(weights[which].row(), span, buffers.weight);
    const float* const bias = widen(biases[which].row(), span, buffers.bias);

    for (int64_t t = run.first; t < run.end; ++t) {
      for (int64_t h = 0; h < heads; ++h) widen_into(buffers.token + h * width, in.row(run.batch, t, h), width);
      for (int64_t s = 0; s < spans && how.kind != NormKind::NONE; ++s) {
        float* const values = buffers.token + s * span;
        const Statistics stats = statistics(how.kind, values, span, how.eps);
        normalize(values, values, span, stats, weight, bias);
        if (!means[which]) continue;
        *means[which].row(run.batch, t, s).as<float>() = stats.mean;
        *rstds[which].row(run.batch, t, s).as<float>() = stats.rstd;
      }
      const int64_t position = run.first_position + t;
      const Rotation rotation = rotation_at(position, buffers);
      visit(out.row(run.batch, 0, position), [&](auto* first_head) ATB_FORMULA {
        for (int64_t h = 0; h < heads; ++h) {
          rotate(first_head + h * out.stride(1), buffers.token + h * width, width, rotation);
        }
      });
    }
  }

  // Positions past the end of the tables are not rotated.
  Rotation rotation_at(int64_t position, const Buffers& buffers) const {
    if (position >= cos.size(0)) return {nullptr, nullptr, 0, 1};
    const int64_t width = cos.size(1);
    return {widen(cos.row(position), width, buffers.cos), widen(sin.row(position), width, buffers.sin), width,
            rotary_chunk};
  }
};

Registered<NormRopeConcat> registered;

}  // namespace
}  // namespace atb
