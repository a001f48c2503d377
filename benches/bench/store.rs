//! A Redis and its contents: fills it before a workload runs, and checks its counts afterwards.

use std::{collections::HashMap, time::SystemTime};

use anyhow::{Context, Result, ensure};
use tallybox::pb::{self, operation_result::Response};
use tonic::transport::Channel;

use crate::{
    load::clients::{Generated, channel},
    options::Options,
    servers::{ENVOY_LIMIT, Redis, Setup, Tallybox},
    work::{
        self, Audit, Input, Step, Workload,
        rpc::envoy::rate_limit_service_client::RateLimitServiceClient,
    },
};

pub struct Store {
    pub redis: Redis,
    /// The way in for filling and checking. It is never measured.
    steward: Channel,
    _steward: Tallybox,
    /// The operations that each workload was sent, by its prefix.
    sent: HashMap<String, (Workload, usize)>,
    opening_hour: u64,
}

impl Store {
    pub async fn open(options: &Options, redis: Redis) -> Result<Self> {
        let steward = Tallybox::start(options, &redis, Setup::EnvoyLimits).await?;
        Ok(Self {
            redis,
            steward: channel(steward.process.address).await?,
            _steward: steward,
            sent: HashMap::new(),
            opening_hour: hour()?,
        })
    }

    pub async fn standalone(options: &Options) -> Result<Self> {
        Self::open(options, Redis::standalone(None).await?).await
    }

    /// Does nothing the second time.
    pub async fn fill(&mut self, workload: Workload) -> Result<()> {
        if self.sent.contains_key(&workload.prefix()) {
            return Ok(());
        }
        self.sent.insert(workload.prefix(), (workload, 0));
        if let Some(seed) = workload.work.seed {
            for response in self.on_every_key(workload, seed).await? {
                let is_right = (seed.is_right)(&response, workload.input(0));
                ensure!(is_right, "cannot fill in {workload}: {response:?}");
            }
        }
        Ok(())
    }

    pub fn record(&mut self, workload: Workload, operations: usize) {
        let entry = self.sent.entry(workload.prefix());
        entry.or_insert((workload, 0)).1 += operations;
    }

    /// Fails unless each workload that counts has counted every operation exactly once.
    pub async fn audit(&self) -> Result<()> {
        for &(workload, sent) in self.sent.values() {
            let counted = match workload.work.audit {
                None => continue,
                Some(Audit::Read(step, count)) => {
                    let responses = self.on_every_key(workload, step).await?;
                    let counted = responses.iter().map(count).sum::<Option<i64>>();
                    counted.with_context(|| format!("cannot read the counts of {workload}"))?
                }
                Some(Audit::Envoy) => {
                    let counted = self.envoy_hits(workload).await?;
                    if hour()? != self.opening_hour {
                        eprintln!("{workload} is not audited: a new hour has reset its counts");
                        continue;
                    }
                    counted
                }
            };
            ensure!(
                counted == sent as i64,
                "{workload}: sent {sent}, counted {counted}"
            );
        }
        Ok(())
    }

    async fn on_every_key(&self, workload: Workload, step: Step) -> Result<Vec<Response>> {
        let mut client = Generated::new(self.steward.clone());
        let mut responses = Vec::new();
        let batch_size = if workload.is_small() { 1000 } else { 4 };
        for inputs in every_key(&workload).chunks(batch_size) {
            let requests = inputs.iter().copied().map(step.request);
            let operations = requests.map(work::operation).collect();
            let reply = client.batch(pb::BatchRequest { operations }).await?;
            for result in &reply.get_ref().results {
                responses.push(work::response(result)?.clone());
            }
        }
        Ok(responses)
    }

    async fn envoy_hits(&self, workload: Workload) -> Result<i64> {
        let mut client = RateLimitServiceClient::new(self.steward.clone());
        let mut hits = 0;
        for inputs in every_key(&workload).chunks(100) {
            let reply = client
                .should_rate_limit(work::envoy_request(inputs))
                .await?;
            for status in &reply.get_ref().statuses {
                // Asking is a hit too.
                hits += i64::from(ENVOY_LIMIT - status.limit_remaining) - 1;
            }
        }
        Ok(hits)
    }
}

fn every_key(workload: &Workload) -> Vec<Input<'_>> {
    (0..workload.keys).map(|key| workload.input(key)).collect()
}

fn hour() -> Result<u64> {
    Ok(SystemTime::UNIX_EPOCH.elapsed()?.as_secs() / 3600)
}
