//! Runs operations, alone or several at a time: plan, execute, decode.

use std::iter::repeat_n;

use opentelemetry::trace::SpanContext;

use super::Call;
use crate::{
    backend::Executor,
    command::Command,
    error::{Error, Result},
    ops::{self, Batch, Procedure, Progress, Transaction},
    pb,
    telemetry::metrics::Tally,
};

impl Call {
    pub async fn run<P: Procedure>(&self, request: P) -> Result<P::Response> {
        let mut tally = Tally::default();
        let response = self.run_with(request, &mut tally).await;
        self.count(tally);
        response
    }

    pub(super) async fn run_with<P: Procedure>(
        &self,
        request: P,
        tally: &mut Tally,
    ) -> Result<P::Response> {
        let mut commands = Vec::with_capacity(1);
        let pending = ops::plan(request, &self.scope(), &mut commands)?;
        let progress =
            ops::decode::<P>(pending, &mut self.begin(commands, 0).await?.take(), tally)?;
        match progress.done() {
            Ok(response) => Ok(response),
            // Boxed, to keep it out of every call's future.
            Err(progress) => Box::pin(self.complete(progress)).await,
        }
    }

    pub async fn batch(&self, request: pb::BatchRequest) -> Result<pb::BatchResponse> {
        let (batch, commands) = Batch::plan(request.operations, &self.scope())?;
        let mut executor = self.begin(commands, batch.overhead()).await?;
        let progress = self.tallying(|tally, failed| batch.decode(executor.take(), tally, failed));
        let results = self.complete(progress).await?;
        Ok(pb::BatchResponse { results })
    }

    pub async fn transaction(
        &self,
        request: pb::TransactionRequest,
    ) -> Result<pb::TransactionResponse> {
        let (transaction, command) = Transaction::plan(request, &self.scope())?;
        let mut executor = self.begin(Vec::from_iter(command), 0).await?;
        let reply = executor.take().next().transpose()?;
        let charge = self.account().charge();
        self.tallying(|tally, failed| transaction.decode(reply, charge, tally, failed))
    }

    /// Runs the first commands of a call, of whose reply `taken` bytes are spoken for. Only these
    /// are refused under overload: later ones finish what has been begun.
    async fn begin(&self, commands: Vec<Command>, taken: usize) -> Result<Executor<'_>> {
        let mut executor = Executor::new(self.caller());
        executor.add(commands, taken, 0, self.span.as_deref())?;
        if let Err(refusal) = executor.run_unless_overloaded().await {
            (self.tenancy.tenant.rpc(self.rpc, self.engine())).refuse_for_now();
            return Err(refusal);
        }
        Ok(executor)
    }

    /// Runs commands until their results can be taken.
    pub(super) async fn execute(&self, commands: Vec<Command>) -> Result<Executor<'_>> {
        let mut executor = Executor::new(self.caller());
        executor.add(commands, 0, 0, self.span.as_deref())?;
        executor.run().await;
        Ok(executor)
    }

    /// Takes the further round trips that an operation or a batch needs, if any.
    pub(super) async fn complete<R>(&self, mut progress: Progress<R>) -> Result<R> {
        loop {
            let (commands, next) = match progress {
                Progress::Done(response) => return Ok(response),
                Progress::Continue(commands, next) => (commands, next),
            };
            let count = commands.len();
            let mut executor = self.execute(commands).await;
            progress = self.tallying(|_, failed| match &mut executor {
                Ok(executor) => next.resume(&mut executor.take(), failed),
                // Something may have been applied by now, so the operations fail one by one.
                Err(error) => next.resume(&mut repeat_n(Err(error.clone()), count), failed),
            })?;
        }
    }

    /// Decodes many operations, counting their outcomes and their failures.
    pub(super) fn tallying<T>(&self, decode: impl FnOnce(&mut Tally, &dyn Fn(&Error)) -> T) -> T {
        let mut tally = Tally::default();
        let trace_id = self.span.as_deref().map(SpanContext::trace_id);
        let decoded = decode(&mut tally, &|error| {
            (self.engine()).note_failure(&self.tenancy.tenant, self.rpc.name, error, trace_id)
        });
        self.count(tally);
        decoded
    }

    pub(super) fn count(&self, tally: Tally) {
        let engine = self.engine();
        for subject in tally.denied_subjects() {
            engine.top.denials.record(subject, 1);
        }
        engine.metrics.count(&self.tenancy.tenant.metrics, tally);
    }
}
