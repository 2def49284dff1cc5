"""A worker extension, by which a test sees what the server's decoder runs."""


class Counting:
    def start_counting(self):
        decoder = self.model_runner.model.decoder
        body, self.tokens, self.kernels = decoder.body, [], set()

        def counted(batch, kv):
            self.tokens.append(len(batch.token_ids))
            if not self.kernels:
                self.kernels = {launch.kernel for launch in body.setup([batch, kv]).launches}
            return body(batch, kv)

        decoder.body = counted

    def take_counts(self):
        tokens, self.tokens = self.tokens, []
        return {"tokens": tokens, "kernels": sorted(self.kernels)}
