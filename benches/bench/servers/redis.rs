//! Redis without persistence: one node, or a cluster of three primaries.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};
use redis::FromRedisValue;

use super::process::{Pid, Process, free_address, installed, wait_until};

pub struct Redis {
    nodes: Vec<Process>,
}

impl Redis {
    pub fn program() -> Result<PathBuf> {
        installed(&["redis-server", "valkey-server"]).context("no Redis on PATH")
    }

    pub async fn standalone(port: Option<u16>) -> Result<Self> {
        let address = port.map_or_else(free_address, |port| Ok((Ipv4Addr::LOCALHOST, port).into()));
        let nodes = vec![start_node(address?, "").await?];
        Ok(Self { nodes })
    }

    pub async fn cluster() -> Result<Self> {
        let mut nodes = Vec::new();
        let mut meet_first = None;
        for slots in ["0 5460", "5461 10922", "10923 16383"] {
            let bus = free_address()?.port();
            let settings = format!("cluster-enabled yes\ncluster-port {bus}");
            let node = start_node(free_address()?, &settings).await?;
            let run = |line: &str| query::<()>(&node, &line.split(' ').collect::<Vec<_>>());
            run(&format!("CLUSTER ADDSLOTSRANGE {slots}"))?;
            let port = node.address.port();
            run(meet_first.get_or_insert(format!("CLUSTER MEET 127.0.0.1 {port} {bus}")))?;
            nodes.push(node);
        }
        for node in &nodes {
            wait_until("the cluster to form", async || {
                Ok(query::<String>(node, &["CLUSTER", "INFO"])?.contains("cluster_state:ok"))
            })
            .await?;
        }
        Ok(Self { nodes })
    }

    pub fn address(&self) -> SocketAddr {
        self.nodes[0].address
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.nodes.iter().map(Process::pid).collect()
    }

    /// Runs a command on the first node.
    pub fn query<T: FromRedisValue>(&self, command: &[&str]) -> Result<T> {
        query(&self.nodes[0], command)
    }
}

async fn start_node(address: SocketAddr, settings: &str) -> Result<Process> {
    let port = address.port();
    let config = format!("bind 127.0.0.1\nport {port}\nsave \"\"\n{settings}");
    let mut command = Command::new(Redis::program()?);
    command.arg("redis.conf");
    Process::start(&mut command, address, &[("redis.conf", config)]).await
}

fn query<T: FromRedisValue>(node: &Process, command: &[&str]) -> Result<T> {
    let client = redis::Client::open(format!("redis://{}", node.address))?;
    let mut connection = client.get_connection()?;
    Ok(redis::Cmd::new().arg(command).query(&mut connection)?)
}
