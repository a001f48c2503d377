//! What to ask for, on which keys, and what a right answer is.

pub mod catalog;
pub mod rpc;

use std::fmt;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rand::{SeedableRng, distr::weighted::WeightedIndex, prelude::*};
use tallybox::pb::{self, operation::Request, operation_result::Response};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;
pub const SMALL_VALUE: usize = 100;

/// The value that every write of this length stores, and every read must return.
pub fn value(length: usize) -> Bytes {
    static LONGEST: [u8; MIB] = [b'v'; MIB];
    Bytes::from_static(&LONGEST[..length])
}

/// One kind of request, and the test for its reply.
#[derive(Clone, Copy)]
pub struct Step {
    pub rpc: &'static str,
    pub request: fn(Input) -> Request,
    pub decode: fn(Bytes) -> Result<Response>,
    pub is_right: fn(&Response, Input) -> bool,
}

/// A row of the [`catalog`].
pub struct Work {
    pub name: &'static str,
    pub unit: Unit,
    /// Is run on every key beforehand.
    pub seed: Option<Step>,
    /// Are sent in turn.
    pub steps: &'static [Step],
    pub audit: Option<Audit>,
}

/// What a workload's size counts.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    /// The request has just one size.
    Nothing,
    Bytes,
    /// Of a hash or a sorted set.
    Entries,
    Keys,
}

/// How to read back the counts, which must add up to the number of operations sent.
#[derive(Clone, Copy)]
pub enum Audit {
    Read(Step, fn(&Response) -> Option<i64>),
    Envoy,
}

/// Work of one size, on keys of its own.
#[derive(Clone, Copy)]
pub struct Workload {
    pub work: &'static Work,
    pub size: usize,
    pub keys: usize,
    is_zipf: bool,
}

impl Work {
    pub fn small(&'static self, keys: usize) -> Workload {
        match self.unit {
            Unit::Bytes => self.sized(SMALL_VALUE, keys),
            _ => self.sized(1, keys),
        }
    }

    pub fn large(&'static self, keys: usize) -> Option<Workload> {
        match self.unit {
            Unit::Nothing => None,
            Unit::Bytes => Some(self.sized(64 * KIB, keys)),
            Unit::Entries | Unit::Keys => Some(self.sized(1000, keys)),
        }
    }

    /// On at most `keys` keys: the larger they are the fewer, so that all of them fit in memory.
    pub fn sized(&'static self, size: usize, keys: usize) -> Workload {
        let keys = match self.unit {
            Unit::Bytes if size > SMALL_VALUE => keys.min(64 * MIB / size),
            Unit::Entries => keys.div_ceil(size),
            _ => keys,
        };
        Workload {
            work: self,
            size,
            keys,
            is_zipf: false,
        }
    }
}

impl Workload {
    pub fn zipf(mut self) -> Self {
        self.is_zipf = true;
        self
    }

    pub fn is_small(&self) -> bool {
        self.size == self.work.small(1).size
    }

    pub fn prefix(&self) -> String {
        format!("{}-{}-{}:", self.work.name, self.size, self.keys)
    }

    pub fn input(&self, number: usize) -> Input<'_> {
        Input {
            workload: self,
            number,
        }
    }

    /// The keys in the order of use, which is the same in every run.
    pub fn draws(&self) -> Vec<Input<'_>> {
        let mut random = StdRng::seed_from_u64(0);
        let stride = self.input(0).key_count();
        let mut numbers: Vec<_> = (0..self.keys).step_by(stride).collect();
        if self.is_zipf {
            let weights = (1..=self.keys).map(|rank| 1.0 / rank as f64);
            let zipf = WeightedIndex::new(weights).expect("there is a key");
            numbers.fill_with(|| zipf.sample(&mut random));
        }
        numbers.shuffle(&mut random);
        numbers.into_iter().map(|n| self.input(n)).collect()
    }

    /// Every step on every draw, to be sent over and over. The steps on one key lie far apart,
    /// so that a removal finds what a write has stored, however concurrent calls overtake.
    pub fn requests(&self) -> Vec<Request> {
        let (draws, steps) = (self.draws(), self.work.steps);
        let request = |position: usize| {
            let (round, step) = (position / steps.len(), position % steps.len());
            let draw = (round + step * draws.len() / steps.len()) % draws.len();
            (steps[step].request)(draws[draw])
        };
        (0..draws.len() * steps.len()).map(request).collect()
    }

    /// Checks the reply to the request at this position.
    pub fn verify(&self, position: usize, response: &Response) -> Result<()> {
        let step = self.work.steps[position % self.work.steps.len()];
        let is_right = (step.is_right)(response, self.input(0));
        ensure!(is_right, "wrong reply: {:.300}", format!("{response:?}"));
        Ok(())
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.work.name)?;
        match (self.work.unit, self.size) {
            _ if self.is_small() => {}
            (Unit::Bytes, size @ MIB..) => write!(f, ", {} MiB", size / MIB)?,
            (Unit::Bytes, size) => write!(f, ", {} KiB", size / KIB)?,
            (Unit::Keys, size) => write!(f, ", {size} keys")?,
            (_, size) => write!(f, ", {size} entries")?,
        }
        match self.keys {
            1 if self.is_small() => f.write_str(", hot key"),
            _ if self.is_zipf => f.write_str(", Zipf keys"),
            _ => Ok(()),
        }
    }
}

/// One key of a workload, with what a request for it is made of.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    workload: &'a Workload,
    number: usize,
}

impl Input<'_> {
    /// Ends in twelve digits, as the keys of redis-benchmark do.
    pub fn key(self) -> String {
        format!("{}{:012}", self.workload.prefix(), self.number)
    }

    fn key_count(self) -> usize {
        self.size_in(Unit::Keys).unwrap_or(1)
    }

    fn keys(self) -> Vec<String> {
        let numbers = self.number..self.number + self.key_count();
        let key = |number| self.workload.input(number % self.workload.keys).key();
        numbers.map(key).collect()
    }

    pub fn value(self) -> Bytes {
        value(self.size_in(Unit::Bytes).unwrap_or(SMALL_VALUE))
    }

    pub fn size(self) -> usize {
        self.workload.size
    }

    fn size_in(self, unit: Unit) -> Option<usize> {
        (self.workload.work.unit == unit).then_some(self.size())
    }

    /// Of its members or fields.
    fn names(self) -> impl Iterator<Item = String> {
        (0..self.size()).map(|index| format!("entry{index}"))
    }
}

pub fn operation(request: Request) -> pb::Operation {
    pb::Operation {
        request: Some(request),
    }
}

pub fn response(result: &pb::OperationResult) -> Result<&Response> {
    result.response.as_ref().context("an empty result")
}

/// Charges each of these keys once, in the domain that every server of Envoy's protocol is given.
pub fn envoy_request(inputs: &[Input]) -> rpc::envoy::RateLimitRequest {
    let descriptor = |input: &Input| rpc::envoy::RateLimitDescriptor {
        entries: vec![rpc::envoy::rate_limit_descriptor::Entry {
            key: "user".into(),
            value: input.key(),
        }],
        ..Default::default()
    };
    rpc::envoy::RateLimitRequest {
        domain: "bench".into(),
        descriptors: inputs.iter().map(descriptor).collect(),
        hits_addend: 1,
    }
}
