rounds: 30
model: {name: mlp, args: {hidden: [64]}}
compression: {update: "half:Half", probe: "half:Half"}
aggregation: {rule: "shortest:Shortest", tolerate: 2}
attack: {kind: "static:Static", fraction: 0.2, scale: 500}
