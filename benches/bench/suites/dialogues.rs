//! The RPCs that cannot be sent from a list, because a call builds on an earlier reply or is no
//! operation. Scan and RemovePrefix are in the `scaling` suite.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use tallybox::pb::{self, admin_service_client::AdminServiceClient, subscribe_response::Event};
use tokio::sync::Mutex;
use tonic::Streaming;

use crate::{
    load::{
        Shape, Turn, calling,
        clients::{Generated, channel, connect},
    },
    options::Options,
    report,
    sample::{Meter, Sample},
    servers::{Redis, Setup, Tallybox},
    work::{KIB, SMALL_VALUE, value},
};

const SHAPE: Shape = Shape::new(4, 16);

#[derive(Clone, Copy)]
enum Dialogue {
    /// With a value of this length.
    Fill(usize),
    Release,
    Deliver(usize),
    Status,
}

const DIALOGUES: [(&str, Dialogue); 6] = [
    ("GetOrLease, Fill and Del", Dialogue::Fill(SMALL_VALUE)),
    ("GetOrLease, Fill and Del, 64 KiB", Dialogue::Fill(64 * KIB)),
    ("GetOrLease and ReleaseLease", Dialogue::Release),
    ("Publish to Subscribe", Dialogue::Deliver(SMALL_VALUE)),
    ("Publish to Subscribe, 64 KiB", Dialogue::Deliver(64 * KIB)),
    ("Status", Dialogue::Status),
];

pub async fn run(options: &Options, rounds: usize) -> Result<()> {
    let redis = Redis::standalone(None).await?;
    let mut results = Vec::new();
    for (name, dialogue) in DIALOGUES.into_iter().filter(|it| options.selects(it.0)) {
        let mut samples = Vec::new();
        for _ in 0..rounds {
            let server = Tallybox::start(options, &redis, Setup::Plain)
                .await?
                .process;
            let meter = Meter::new(Some(server.pid()), redis.pids())?;
            let measuring = dialogue.measure(server.address, &meter, options.duration / 2);
            samples.push(measuring.await.context(name)?.0);
        }
        results.push((name.to_owned(), Sample::median(&samples)));
    }
    let title = "Dialogues through a generated client, 4×16: each call is an operation";
    report::samples(title, &results);
    Ok(())
}

impl Dialogue {
    async fn measure(
        self,
        address: SocketAddr,
        meter: &Meter,
        time: Duration,
    ) -> Result<(Sample, usize)> {
        let clients = connect(address, SHAPE.connections).await?;
        let admin = AdminServiceClient::new(channel(address).await?);
        let mut subscriptions = Vec::new();
        if let Self::Deliver(_) = self {
            for (lane, client) in clients.iter().cycle().take(SHAPE.lanes()).enumerate() {
                subscriptions.push(Mutex::new(
                    subscribe(client.clone(), lane.to_string()).await?,
                ));
            }
        }
        let call = async move |turn: Turn| {
            let (client, key) = (turn.connection(&clients).clone(), turn.lane.to_string());
            match self {
                Self::Fill(length) => fill_and_delete(client, key, value(length)).await,
                Self::Release => release(client, key).await,
                Self::Deliver(length) => {
                    publish(client, key, value(length)).await?;
                    receive(&mut *subscriptions[turn.lane].lock().await, value(length)).await?;
                    Ok(1)
                }
                Self::Status => {
                    let status = admin
                        .clone()
                        .status(pb::StatusRequest {})
                        .await?
                        .into_inner();
                    ensure!(status.backends.iter().any(|it| it.active), "{status:?}");
                    Ok(1)
                }
            }
        };
        meter.run(calling(SHAPE, call), time).await
    }
}

async fn fill_and_delete(mut client: Generated, key: String, value: Bytes) -> Result<usize> {
    let lease = lease(&mut client, &key).await?;
    fill(&mut client, &key, lease, value).await?;
    let request = pb::DelRequest {
        keys: vec![key],
        condition: None,
    };
    ensure!(
        client.del(request).await?.get_ref().deleted == 1,
        "not deleted"
    );
    Ok(3)
}

async fn release(mut client: Generated, key: String) -> Result<usize> {
    let request = pb::ReleaseLeaseRequest {
        lease: lease(&mut client, &key).await?,
        key,
        field: None,
    };
    client.release_lease(request).await?;
    Ok(2)
}

pub async fn get_or_lease(client: &mut Generated, key: &str) -> Result<pb::GetOrLeaseResponse> {
    let request = pb::GetOrLeaseRequest {
        key: key.to_owned(),
        ..Default::default()
    };
    Ok(client.get_or_lease(request).await?.into_inner())
}

pub async fn lease(client: &mut Generated, key: &str) -> Result<String> {
    let lease = get_or_lease(client, key).await?.lease;
    ensure!(!lease.is_empty(), "no lease was granted");
    Ok(lease)
}

pub async fn fill(client: &mut Generated, key: &str, lease: String, value: Bytes) -> Result<()> {
    let request = pb::FillRequest {
        key: key.to_owned(),
        lease,
        value,
        ..Default::default()
    };
    ensure!(client.fill(request).await?.get_ref().stored, "not filled");
    Ok(())
}

type Subscription = Streaming<pb::SubscribeResponse>;

/// Returns once the subscription is ready.
pub async fn subscribe(mut client: Generated, channel: String) -> Result<Subscription> {
    let request = pb::SubscribeRequest {
        channels: vec![channel],
        prefixes: Vec::new(),
    };
    let mut subscription = client.subscribe(request).await?.into_inner();
    let event = subscription.message().await?.and_then(|it| it.event);
    ensure!(
        matches!(event, Some(Event::Ready(_))),
        "not ready: {event:?}"
    );
    Ok(subscription)
}

pub async fn publish(mut client: Generated, channel: String, value: Bytes) -> Result<()> {
    let data = Some(pb::publish_request::Data::Value(value));
    client.publish(pb::PublishRequest { channel, data }).await?;
    Ok(())
}

pub async fn receive(subscription: &mut Subscription, value: Bytes) -> Result<()> {
    let event = subscription.message().await?.and_then(|it| it.event);
    let is_right = matches!(&event, Some(Event::Message(message)) if message.value == value);
    ensure!(is_right, "wrong event: {:.300}", format!("{event:?}"));
    Ok(())
}
