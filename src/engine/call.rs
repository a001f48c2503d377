//! One admitted call, and the running of its operations.

use std::{future::pending, sync::Arc};

use opentelemetry::trace::SpanContext;
use tokio::{
    select,
    time::{Instant, sleep_until},
};

use super::{Engine, Rpc, Session};
use crate::{
    auth::Credential,
    backend::{Caller, Exchange},
    capacity::Admission,
    command::Command,
    config::Access,
    error::{Error, Result},
    namespace::Namespace,
    ops::{self, Batch, EnvoyCheck, Procedure, Progress, Scope, Transaction},
    pb::{self, envoy::service::ratelimit::v3 as envoy},
    telemetry::metrics::Tally,
};

/// What a request's headers say.
pub struct Headers<'a> {
    pub authorization: Option<&'a [u8]>,
    pub namespace: Option<&'a [u8]>,
    pub deadline: Option<Instant>,
    pub has_trace_parent: bool,
}

pub struct Call {
    pub session: Arc<Session>,
    pub admission: Admission,
    pub rpc: &'static str,
    pub(super) namespace: Namespace,
    pub(super) deadline: Option<Instant>,
    pub(super) span: Option<Box<SpanContext>>,
    pub(super) has_trace_parent: bool,
    access: Access,
    credential: Credential,
}

impl Call {
    /// Every call but a health check begins here.
    pub fn admit(
        session: Arc<Session>,
        rpc: &Rpc,
        headers: Headers<'_>,
        span: Option<&SpanContext>,
    ) -> Result<Self> {
        let credential = Credential::from_header(headers.authorization);
        let (namespace, access) = session.authorize(&credential, || {
            let name = headers
                .namespace
                .map(|name| String::from_utf8_lossy(name).parse());
            name.transpose().map_err(|_| {
                Error::invalid("tallybox-namespace", "must match [A-Za-z0-9_.-]{1,64}")
            })
        })?;
        let admission = session.account.admit()?;
        let span = span.cloned().map(Box::new);
        Ok(Self {
            session,
            admission,
            rpc: rpc.name,
            namespace,
            deadline: headers.deadline,
            has_trace_parent: headers.has_trace_parent,
            span,
            access,
            credential,
        })
    }

    pub fn engine(&self) -> &Engine {
        &self.session.engine
    }

    pub(super) fn scope(&self) -> Scope<'_> {
        Scope {
            namespace: &self.namespace,
            access: self.access,
            config: &self.engine().config,
        }
    }

    pub(super) fn caller(&self) -> Caller<'_> {
        let Session {
            engine,
            account,
            worker,
            ..
        } = &*self.session;
        Caller {
            backends: &engine.backends,
            traces: engine.traces.as_ref(),
            account,
            worker: *worker,
            deadline: self.deadline,
        }
    }

    /// Runs the commands of one reply. They are group 0 of the exchange.
    pub(super) async fn exchange(
        &self,
        commands: impl IntoIterator<Item = Command>,
        taken: usize,
    ) -> Result<Exchange<'_>> {
        let mut exchange = Exchange::new(self.caller());
        let group = exchange.add(commands, taken, self.span.as_deref())?;
        exchange.finish(group).await;
        Ok(exchange)
    }

    pub async fn run<O: Procedure>(&self, op: O) -> Result<O::Response> {
        let mut tally = Tally::default();
        let response = self.run_with(op, &mut tally).await;
        self.engine().metrics.count(tally);
        response
    }

    pub(super) async fn run_with<O: Procedure>(
        &self,
        op: O,
        tally: &mut Tally,
    ) -> Result<O::Response> {
        let mut commands = Vec::with_capacity(1);
        let pending = ops::plan(op, &self.scope(), &mut commands)?;
        let mut exchange = self.exchange(commands, 0).await?;
        let progress = ops::decode::<O>(pending, &mut exchange.results(0), tally)?;
        self.complete(progress).await
    }

    /// Takes the further round trips that an operation or a batch needs, if any.
    pub(super) async fn complete<R>(&self, mut progress: Progress<R>) -> Result<R> {
        loop {
            let (commands, next) = match progress {
                Progress::Done(response) => return Ok(response),
                Progress::Continue(commands, next) => (commands, next),
            };
            let count = commands.len();
            // Boxed, to keep it out of every call's future.
            let mut exchange = Box::pin(self.exchange(commands, 0)).await;
            progress = self.tallying(|_, failed| match &mut exchange {
                Ok(exchange) => next.resume(&mut exchange.results(0), failed),
                // Something may have been applied by now, so the operations fail one by one.
                Err(error) => {
                    next.resume(&mut std::iter::repeat_n(Err(error.clone()), count), failed)
                }
            })?;
        }
    }

    pub async fn batch(&self, request: pb::BatchRequest) -> Result<pb::BatchResponse> {
        let (batch, commands) = Batch::plan(request.operations, &self.scope())?;
        let mut exchange = self.exchange(commands, batch.overhead()).await?;
        let progress =
            self.tallying(|tally, failed| batch.decode(exchange.results(0), tally, failed));
        let results = self.complete(progress).await?;
        Ok(pb::BatchResponse { results })
    }

    pub async fn transaction(
        &self,
        request: pb::TransactionRequest,
    ) -> Result<pb::TransactionResponse> {
        let (transaction, command) = Transaction::plan(request, &self.scope())?;
        let reply = self
            .exchange(command, 0)
            .await?
            .results(0)
            .next()
            .transpose()?;
        self.tallying(|tally, failed| {
            transaction.decode(reply, self.session.account.charge(), tally, failed)
        })
    }

    pub async fn should_rate_limit(
        &self,
        request: envoy::RateLimitRequest,
    ) -> Result<envoy::RateLimitResponse> {
        let check = EnvoyCheck::new(&request, &self.engine().envoy_limits.load(), &self.scope())?;
        self.run(check).await
    }

    pub async fn status(&self, _: pb::StatusRequest) -> Result<pb::StatusResponse> {
        self.access.require(Access::Admin)?;
        Ok(pb::StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            backends: self.engine().backends.status(),
        })
    }

    /// Decodes many operations, counting their outcomes and their failures.
    pub(super) fn tallying<T>(&self, decode: impl FnOnce(&mut Tally, &dyn Fn(&Error)) -> T) -> T {
        let mut tally = Tally::default();
        let trace_id = || self.span.as_deref().map(SpanContext::trace_id);
        let decoded = decode(&mut tally, &|error| {
            self.engine().note_failure(self.rpc, error, trace_id)
        });
        self.engine().metrics.count(tally);
        decoded
    }

    /// Why a long call must end: its caller lost access, its deadline passed, or the server stops.
    pub async fn interrupted(&self) -> Error {
        let deadline = async {
            match self.deadline {
                Some(deadline) => sleep_until(deadline).await,
                None => pending().await,
            }
        };
        let is_still_allowed = || {
            let namespace = || Ok(Some(self.namespace.clone()));
            let (_, access) = self.session.authorize(&self.credential, namespace)?;
            access.require(self.access)
        };
        select! {
            error = self.session.revoked(is_still_allowed) => error,
            () = deadline => Error::DeadlineExceeded,
            () = self.engine().stopping.cancelled() => Error::ShuttingDown,
        }
    }
}

impl Session {
    /// The credential comes first, so that a stranger learns nothing, not even of a bad header.
    fn authorize(
        &self,
        credential: &Credential,
        named: impl FnOnce() -> Result<Option<Namespace>>,
    ) -> Result<(Namespace, Access)> {
        let clients = self.engine.clients.load();
        let client = clients.identify(credential, &self.certificate_names)?;
        Ok((
            client.enter(named()?, &self.engine.config.settings.data.namespace)?,
            client.access,
        ))
    }

    /// Whether a request comes from a known client, whatever its namespaces.
    pub fn authenticate(&self, credential: &Credential) -> Result<()> {
        let clients = self.engine.clients.load();
        clients
            .identify(credential, &self.certificate_names)
            .map(drop)
    }

    /// Returns once a change of the clients makes `check` fail.
    pub async fn revoked(&self, check: impl Fn() -> Result<()>) -> Error {
        let mut changes = self.engine.clients_changed.subscribe();
        loop {
            if let Err(error) = check() {
                return error;
            }
            _ = changes.changed().await;
        }
    }
}
