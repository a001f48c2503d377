//! Runs the commands of clients/conformance through the Rust client.

use std::{collections::HashMap, io::stdin, time::Duration};

use anyhow::Context;
use futures_util::TryFutureExt;
use opentelemetry::{context::FutureExt, global, propagation::TextMapPropagator};
use opentelemetry_sdk::{propagation::TraceContextPropagator, trace::SdkTracerProvider};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tallybox::client::{Client, Error, ErrorReason, Rule, Ttl};
use tokio::sync::oneshot;
use tonic::metadata::BinaryMetadataValue;

#[derive(Deserialize, Default)]
#[serde(default)]
struct Command {
    id: u64,
    target: u64,
    r#do: String,
    r#type: String,
    parent: String,
    address: String,
    namespace: String,
    token: Option<String>,
    ca: Option<String>,
    key: String,
    keys: Vec<String>,
    value: Value,
    values: HashMap<String, String>,
    by: Option<i64>,
    cost: Option<u64>,
    limit: u64,
    settle: Option<u64>,
    peek: bool,
    policy: String,
    subkey: String,
    fallback: String,
    tags: Vec<String>,
    error: bool,
    failure_ttl: Value,
    ttl: Value,
    timeout: Value,
    wait: Value,
    lease_ttl: Value,
    refresh_before: Value,
}

#[derive(Serialize, Deserialize)]
struct Record {
    name: String,
    scores: Vec<i64>,
}

const PATIENCE: Duration = Duration::from_secs(30);

fn time(milliseconds: &Value) -> Option<Duration> {
    milliseconds.as_u64().map(Duration::from_millis)
}

fn say(id: u64, what: &str, value: impl Serialize) {
    println!("{}", json!({ "id": id, what: value }));
}

fn name_of(error: &Error) -> String {
    match error.reason() {
        _ if error.next_load_in().is_some() => "LOAD_FAILED".to_owned(),
        ErrorReason::Unspecified => format!("{:?}", error.code()).to_uppercase(),
        reason => reason.as_str_name().replace("ERROR_REASON_", ""),
    }
}

fn connect(command: &Command) -> anyhow::Result<Client> {
    let scheme = command.ca.as_ref().map_or("http", |_| "https");
    let mut builder = Client::builder(format!("{scheme}://{}", command.address))
        .namespace(&command.namespace)
        .timeout(time(&command.timeout).unwrap_or(PATIENCE));
    if let (Some(ca), Some(token)) = (&command.ca, &command.token) {
        builder = builder.ca_certificate(std::fs::read(ca)?).token(token);
    }
    Ok(builder.connect_lazy()?)
}

async fn typed<T: Serialize + DeserializeOwned>(
    client: &Client,
    command: &Command,
) -> anyhow::Result<Value> {
    let (cache, key) = (client.cache::<T>(), &command.key);
    if command.r#do == "get" {
        return Ok(json!(cache.get(key).await?));
    }
    let value = T::deserialize(&command.value)?;
    Ok(json!(cache.set(key, &value, time(&command.ttl)).await?))
}

/// Bytes travel as base64, which is also how gRPC writes a binary header.
async fn binary(client: &Client, command: &Command) -> anyhow::Result<Value> {
    let Some(text) = command.value.as_str() else {
        let stored = client.get(&command.key).await?.unwrap_or_default();
        let header = BinaryMetadataValue::from_bytes(&stored);
        return Ok(json!(str::from_utf8(header.as_encoded_bytes())?));
    };
    let bytes = BinaryMetadataValue::from_static(text.to_owned().leak()).to_bytes()?;
    client.set(&command.key, bytes).await?;
    Ok(Value::Null)
}

async fn load(
    client: &Client,
    command: &Command,
    resume: oneshot::Receiver<Command>,
) -> anyhow::Result<Value> {
    let mut cache = client
        .cache::<String>()
        .wait(time(&command.wait).unwrap_or(PATIENCE))
        .lease_ttl(time(&command.lease_ttl).unwrap_or(PATIENCE));
    if let Some(ttl_left) = time(&command.refresh_before) {
        cache = cache.refresh_before(ttl_left);
    }
    if !command.tags.is_empty() {
        cache = cache.tags(&command.tags);
    }
    let cache = cache.share_failures(time(&command.failure_ttl).unwrap_or(PATIENCE));
    let mut resume = Some(resume);
    let mut loader = |keys: Vec<String>| {
        let resume = resume.take();
        async move {
            say(command.id, "running", &keys);
            let resume = resume.context("the loader ran twice")?.await?;
            anyhow::ensure!(!resume.error, "LOADER");
            Ok(keys
                .iter()
                .map(|key| resume.values[key].clone())
                .collect::<Vec<_>>())
        }
    };
    let (key, ttl) = (&command.key, time(&command.ttl));
    if command.r#do == "load" {
        let load_one = || loader(vec![key.clone()]).map_ok(|values| values.concat());
        return Ok(json!(cache.get_or_load(key, ttl, load_one).await?));
    }
    let values = cache.get_many_or_load(&command.keys, ttl, loader).await?;
    Ok(command.keys.iter().zip(values).collect())
}

async fn limit(client: &Client, command: &Command) -> anyhow::Result<Value> {
    let request = |cost| {
        let rule = Rule::fixed_window(command.limit, Duration::from_hours(1));
        let call = match command.policy.as_str() {
            "" => client.rate_limit(&command.key, [rule]),
            policy => client.rate_limit_by_policy(&command.key, policy),
        };
        let call = call.subkey(&command.subkey).cost(cost);
        call.timeout(time(&command.timeout).unwrap_or(PATIENCE))
    };
    let call = request(command.cost.unwrap_or(1));
    if let Some(cost) = command.settle {
        let decision = call.reserve().await?;
        let settled = match decision.reservation {
            Some(reservation) => request(cost).settle(reservation).await?.allowed,
            None => false,
        };
        return Ok(json!({ "allowed": decision.allowed, "settled": settled }));
    }
    let decision = match command.fallback.as_str() {
        "allow" => call.allow_in_outage(),
        "deny" => call.deny_in_outage(),
        _ if command.peek => call.peek(),
        _ => call,
    }
    .await?;
    let remaining = decision.rules.first().map(|rule| rule.remaining);
    Ok(json!({ "allowed": decision.allowed, "remaining": remaining }))
}

async fn hold(
    client: &Client,
    command: &Command,
    resume: oneshot::Receiver<Command>,
) -> anyhow::Result<Value> {
    let lock = client
        .lock(&command.key)
        .limit(command.limit.max(1).try_into()?)
        .ttl(time(&command.ttl).unwrap_or(PATIENCE))
        .wait(time(&command.wait).unwrap_or_default());
    let lock = lock.await?.context("LOCK_BUSY")?;
    say(command.id, "running", lock.fence());
    lock.while_held(resume).await.context("LOCK_LOST")??;
    lock.release().await?;
    Ok(Value::Null)
}

async fn perform(
    client: &Client,
    command: &Command,
    resume: oneshot::Receiver<Command>,
) -> anyhow::Result<Value> {
    let (key, ttl) = (&command.key, time(&command.ttl));
    Ok(match (command.r#do.as_str(), command.r#type.as_str()) {
        ("get" | "set", "bytes") => binary(client, command).await?,
        ("get" | "set", "integer") => typed::<i64>(client, command).await?,
        ("get" | "set", "record") => typed::<Record>(client, command).await?,
        ("get" | "set", _) => typed::<String>(client, command).await?,
        ("get_many", _) => {
            let values = client.cache::<String>().mget(&command.keys).await?;
            let entries = command.keys.iter().zip(values);
            entries
                .filter_map(|(key, value)| Some((key.clone(), value?)))
                .collect()
        }
        ("set_many", _) => {
            for (key, value) in &command.values {
                client.set(key, value.clone()).ttl(ttl).await?;
            }
            Value::Null
        }
        ("delete", _) => json!(client.del(&command.keys).await?),
        ("expire", _) => json!(match ttl {
            Some(ttl) => client.expire(key, ttl).await?,
            None => client.persist(key).await?,
        }),
        ("ttl", _) => match client.ttl(key).await? {
            Ttl::Missing => Value::Null,
            Ttl::NoExpiry => json!("forever"),
            Ttl::Expires(left) => json!(left.as_millis()),
        },
        ("incr", _) => {
            let call = client.incr(key).by(command.by.unwrap_or(1));
            let timeout = time(&command.timeout).unwrap_or(PATIENCE);
            json!(call.timeout(timeout).await?)
        }
        ("zincr_by", _) => json!(client.zincr_by(key, "ada", 1.0).await?),
        ("invalidate", _) => json!(client.invalidate_tags(&command.tags).await?),
        ("limit" | "reserve", _) => limit(client, command).await?,
        ("load" | "load_many", _) => load(client, command, resume).await?,
        ("lock", _) => hold(client, command, resume).await?,
        _ => anyhow::bail!("unknown command"),
    })
}

async fn answer(client: Client, command: Command, resume: oneshot::Receiver<Command>) {
    let headers = HashMap::from([("traceparent".to_owned(), command.parent.clone())]);
    let parent = TraceContextPropagator::new().extract(&headers);
    let outcome = perform(&client, &command, resume).with_context(parent);
    match outcome.await {
        Ok(result) => say(command.id, "gives", result),
        Err(error) => {
            let name = error.downcast_ref().map_or(error.to_string(), name_of);
            say(command.id, "fails", name);
        }
    }
}

fn main() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _entered = runtime.enter();
    global::set_tracer_provider(SdkTracerProvider::builder().build());
    let mut client = Client::builder("127.0.0.1:50051").connect_lazy()?;
    let (mut resumes, mut tasks) = (HashMap::new(), HashMap::new());

    for line in stdin().lines() {
        for command in serde_json::from_str::<Vec<Command>>(&line?)? {
            let (id, target) = (command.id, command.target);
            match command.r#do.as_str() {
                "connect" => client = connect(&command)?,
                "resume" => {
                    let resume: Option<oneshot::Sender<_>> = resumes.remove(&target);
                    anyhow::ensure!(resume.is_some_and(|resume| resume.send(command).is_ok()));
                }
                "cancel" => {
                    tokio::task::JoinHandle::abort(&tasks[&target]);
                    say(target, "fails", "CANCELLED");
                }
                _ => {
                    let (sender, resume) = oneshot::channel();
                    resumes.insert(id, sender);
                    tasks.insert(id, tokio::spawn(answer(client.clone(), command, resume)));
                    continue;
                }
            }
            say(id, "gives", ());
        }
    }
    Ok(())
}
